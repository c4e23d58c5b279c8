"""Weights in integers, each output with a scale of its own.

A few of T5's numbers are hundreds of times the rest, which would round to zero beside them. So
bytes are taken after Hadamard's rotation, which spreads each over a block. The engine rotates
inputs alike, and their product stays what it was.
"""

from functools import lru_cache
from typing import NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROTATION = 128  # inputs that one rotation mixes
WORD_NORM = 46000  # of a row in 16 bits, so that the product of two such rows fits in 32
_ROWS_AT_ONCE = 1024


class Panels(NamedTuple):
    """How integers lie: [outputs / width, inputs / together, width, together], plus `offset`."""

    width: int = 1
    together: int = 1
    offset: int = 0

    def of(self, rows: Tensor) -> Tensor:
        shifted = (rows.short() + self.offset).to(rows.dtype)
        return shifted.view(-1, self.width, rows.size(1) // self.together, self.together).transpose(
            1, 2
        )

    def rows(self, panels: Tensor) -> Tensor:
        return (panels.transpose(1, 2).flatten(2).flatten(0, 1).short() - self.offset).to(
            panels.dtype
        )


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

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Optional[Tensor], bits: int, panels: Panels) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias, self.bits, self.panels = bias, bits, panels
        outputs, inputs = (padded(size, ROTATION) for size in weight.shape)
        shape = outputs // panels.width, inputs // panels.together, panels.width, panels.together
        dtype = torch.int16 if bits > 8 else torch.int8
        self.register_buffer("integers", torch.empty(shape, dtype=dtype))
        self.register_buffer("scales", torch.empty(outputs))
        for top in range(0, outputs, _ROWS_AT_ONCE):
            scales, rows = self.scales[top : top + _ROWS_AT_ONCE], weight[top : top + _ROWS_AT_ONCE]
            rows = F.pad(rows.float(), (0, inputs - self.in_features, 0, len(scales) - len(rows)))
            if bits <= 8:
                rows = _rotated(rows).div_(ROTATION)
            units = rows.abs().amax(1).clamp_min(1e-30) / (2 ** (bits - 1) - 1)
            scales.copy_(torch.maximum(units, rows.norm(dim=1) / WORD_NORM))
            whole = panels.of(rows.div_(scales.unsqueeze(1)).round_().to(dtype))
            self.integers[top // panels.width :][: len(whole)] = whole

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
