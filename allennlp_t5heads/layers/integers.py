"""Weights in integers, each output with a scale of its own.

A few of T5's numbers are hundreds of times the rest, which would round to zero beside them. So
bytes are taken after Hadamard's rotation, which spreads each over a block. The engine rotates
inputs alike, and their product stays what it was.
"""

from functools import lru_cache
from typing import Any, Callable, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.layers.lazy import LazyTensor

ROTATION = 128  # inputs that one rotation mixes
WORD_NORM = 46000  # of a row in 16 bits, so that the product of two such rows fits in 32
_ROWS_AT_ONCE = 256


class Panels(NamedTuple):
    """How integers lie: [outputs / width, inputs / together, width, together], plus `offset`."""

    width: int = 1
    together: int = 1
    offset: int = 0

    def of(self, rows: Tensor) -> Tensor:
        shape = -1, self.width, rows.size(1) // self.together, self.together
        return _shifted(rows, self.offset).view(shape).transpose(1, 2)

    def rows(self, panels: Tensor) -> Tensor:
        return _shifted(panels.transpose(1, 2).flatten(2).flatten(0, 1), -self.offset)


def _shifted(integers: Tensor, offset: int) -> Tensor:
    """Bytes wrap around, so that 127 + 128 has the bits of an unsigned 255."""
    return (integers.short() + offset).to(integers.dtype) if offset else integers


def padded(count: int, size: int) -> int:
    return count + -count % size


@lru_cache(maxsize=None)
@torch.inference_mode(False)
def _hadamard(size: int = ROTATION) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return pair if size == 2 else torch.kron(pair, _hadamard(size // 2))


def _rotated(rows: Tensor) -> Tensor:
    return (rows.reshape(-1, ROTATION) @ _hadamard().to(rows.device)).view(rows.shape)


class IntegerLinear(nn.Module):
    """Stands where a linear layer stood. Both of its sizes are padded to a multiple of ROTATION."""

    integers: Tensor
    scales: Tensor
    bias: Any

    def __init__(
        self, outputs: int, inputs: int, integers: Tensor, scales: Tensor, bits: int, panels: Panels
    ) -> None:
        super().__init__()
        self.out_features, self.in_features, self.bits, self.panels = outputs, inputs, bits, panels
        self.register_buffer("integers", integers)
        self.register_buffer("scales", scales)
        self.register_parameter("bias", None)

    @classmethod
    @torch.no_grad()
    def rounding(cls, weight: Tensor, bits: int, panels: Panels) -> "IntegerLinear":
        outputs, inputs = (padded(size, ROTATION) for size in weight.shape)
        shape = outputs // panels.width, inputs // panels.together, panels.width, panels.together
        integers = torch.empty(shape, dtype=torch.int16 if bits > 8 else torch.int8)
        scales = torch.empty(outputs)
        for top in range(0, outputs, _ROWS_AT_ONCE):
            units, rows = scales[top : top + _ROWS_AT_ONCE], weight[top : top + _ROWS_AT_ONCE]
            rows = F.pad(rows.float(), (0, inputs - rows.size(1), 0, len(units) - len(rows)))
            if bits <= 8:
                rows = _rotated(rows).div_(ROTATION)
            peaks = rows.abs().amax(1).clamp_min(1e-30)
            units.copy_(torch.maximum(peaks / (2 ** (bits - 1) - 1), rows.norm(dim=1) / WORD_NORM))
            whole = panels.of(rows.div_(units.unsqueeze(1)).round_().to(integers.dtype))
            integers[top // panels.width :][: len(whole)] = whole
        return cls(weight.size(0), weight.size(1), integers, scales, bits, panels)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.out_features, self.in_features])

    def lay_out(self, panels: Panels) -> None:
        if panels != self.panels:
            self.integers = panels.of(self.panels.rows(self.integers)).contiguous()
            self.panels = panels

    def restored(self) -> Tensor:
        """The float32 weight [outputs, inputs] that the integers stand for."""
        rows = self.panels.rows(self.integers) * self.scales.unsqueeze(1)
        rows = _rotated(rows) if self.bits <= 8 else rows
        return rows[: self.out_features, : self.in_features]

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.restored(), self.bias)


class LazyIntegers(LazyTensor):
    """A matrix that is stored in int8. It reads as float32, and `layer()` gives it as it is."""

    def __init__(self, shape: Sequence[int], layer: Callable[[], IntegerLinear]) -> None:
        super().__init__(shape, torch.float32, lambda: layer().restored().contiguous())
        self.layer = layer

    @classmethod
    def rounding(cls, weight: LazyTensor) -> "LazyIntegers":
        if isinstance(weight, cls):
            return weight
        return cls(weight.shape, lambda: IntegerLinear.rounding(weight.read(), 8, Panels()))
