"""A product of float32 rows within ±1, rounded to eight bits, and an int8 weight.

The input's scale is fixed. `linear_dynamic` would take one from the whole batch, and make a
sentence depend on its neighbours.
"""

import warnings
from functools import lru_cache
from typing import Callable, NamedTuple, Optional

import torch
from torch import Tensor

from allennlp_t5heads.compat.kernels import Product


def _fbgemm(weight: Tensor, scales: Tensor, levels: int) -> Product:
    """Rounds and multiplies in one call, so it is the quicker, but torch means to remove it."""
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    zeros = torch.zeros(len(weight), dtype=torch.long)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantized = torch._make_per_channel_quantized_tensor(weight, scales.double(), zeros, 0)
        packed = torch.ops.quantized.linear_prepack(quantized, None)
    return lambda rows: multiply(rows, 1 / levels, levels + 1, packed)


def _onednn(weight: Tensor, scales: Tensor, levels: int) -> Product:
    multiply = torch.ops.onednn.qlinear_pointwise.default
    zeros = torch.zeros(len(weight), dtype=torch.long)
    packed = torch.ops.onednn.qlinear_prepack(weight, [32, weight.size(1)])
    shift = torch.tensor(levels + 1.5)  # The cast then rounds to nearest.
    rest = (1 / levels, levels + 1, packed, scales, zeros, None, 1.0, 0, torch.float32)
    return lambda rows: multiply(torch.add(shift, rows, alpha=levels).byte(), *rest, "none", [], "")


class IntegerKernel(NamedTuple):
    build: Callable[[Tensor, Tensor, int], Product]
    levels: int  # inputs are rounded to multiples of 1 / levels

    def pack(self, weight: Tensor, scales: Tensor) -> Product:
        return self.build(weight, scales, self.levels)

    def is_exact(self) -> bool:
        """Without VNNI instructions, pairs of products saturate unless inputs have seven bits."""
        try:
            multiply = self.pack(torch.full((64, 64), 127, dtype=torch.int8), torch.ones(64))
            return torch.allclose(multiply(torch.ones(4, 64)), torch.tensor(64 * 127.0))
        except (AttributeError, RuntimeError):
            return False


CANDIDATES = [IntegerKernel(build, levels) for build in (_fbgemm, _onednn) for levels in (127, 63)]


@lru_cache(maxsize=None)
def integer_kernel() -> Optional[IntegerKernel]:
    return next(filter(IntegerKernel.is_exact, CANDIDATES), None)
