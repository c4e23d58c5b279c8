"""Products in eight bits, protected from T5's outliers by a rotation.

A few of T5's activations are hundreds of times larger than the rest, which would round to zero
beside them. Rotating inputs and weights alike leaves their product unchanged and spreads each
outlier over a block of entries. Each row has its own scale, so neighbours do not affect it.
"""

import math
from functools import lru_cache
from typing import Tuple

import torch
from torch import Tensor

from allennlp_t5heads.compat import int8_kernels

_WEIGHT_LEVELS = 127
_ROWS_AT_ONCE = 2048
_TINY = torch.tensor(1e-30)


@lru_cache(maxsize=None)
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) * 0.5**0.5, _hadamard(size // 2))


class Int8Matrix:
    """A weight [outputs, inputs] in eight bits, with how far rounding moved each of its rows."""

    def __init__(self, weight: Tensor, block: int) -> None:
        kernel = int8_kernels.integer_kernel()
        assert kernel is not None
        self._block = math.gcd(weight.size(1), block)
        self._rotation = _hadamard(self._block)
        integers = torch.empty(weight.shape, dtype=torch.int8)
        scales, self.errors, self.norms = torch.empty(3, len(weight))
        for start in range(0, len(weight), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            units, peaks = self._rotated_units(weight[rows])
            rounded = units.mul_(_WEIGHT_LEVELS).round()
            integers[rows], scales[rows] = rounded, peaks.squeeze(1) / _WEIGHT_LEVELS
            self.norms[rows] = rounded.norm(dim=1) * scales[rows]
            self.errors[rows] = rounded.sub_(units).norm(dim=1) * scales[rows]
        self._multiply = kernel.pack(integers, scales)
        self._levels = kernel.levels

    def _rotated_units(self, rows: Tensor) -> Tuple[Tensor, Tensor]:
        rotated = torch.mm(rows.reshape(-1, self._block), self._rotation).view(rows.shape)
        peaks = rotated.abs().amax(1, keepdim=True).clamp_min_(_TINY)
        return rotated.div_(peaks), peaks

    def unscaled(self, rows: Tensor) -> Tensor:
        """The product of rows divided by their peaks, which is enough to rank the outputs."""
        return self._multiply(self._rotated_units(rows)[0])

    def with_errors(self, rows: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
        """`unscaled`, the peaks [rows, 1], and how far rounding moved each row [rows, 1]."""
        units, peaks = self._rotated_units(rows)
        steps = units * self._levels
        moved = (steps - steps.round()).norm(dim=1, keepdim=True) / self._levels
        return self._multiply(units), peaks, moved

    def __call__(self, rows: Tensor) -> Tensor:
        units, peaks = self._rotated_units(rows)
        return self._multiply(units).mul_(peaks)
