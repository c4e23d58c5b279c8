"""Dropout that draws four mask entries from each random number."""

from typing import Any, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.compat.kernels import on_cpu

_STEPS = 1 << 16


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """Like `F.dropout`. On a CPU, `rate` is rounded to a multiple of 1/65536."""
    if not training or rate == 0:
        return values
    if not on_cpu(values):
        return F.dropout(values, rate)
    dropped = min(round(rate * _STEPS), _STEPS - 1)
    words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(1 << 63), None)
    draws = words.view(torch.int16)[: values.numel()].view(values.shape)
    return _Masked.apply(values, draws >= dropped - _STEPS // 2, _STEPS / (_STEPS - dropped))


class _Masked(torch.autograd.Function):
    """Keeps one byte an entry for the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return _apply_mask(values, kept, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Tensor, None, None]:  # type: ignore[override]
        return _apply_mask(grad, ctx.saved_tensors[0], ctx.scale), None, None


def _apply_mask(values: Tensor, kept: Tensor, scale: float) -> Tensor:
    # Bytes convert to floats in a vectorised loop; booleans do not.
    return kept.view(torch.uint8).to(values.dtype).mul_(scale).mul_(values)
