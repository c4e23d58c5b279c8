"""How the layers multiply by their weights: the one place where precision and kernels differ."""

from typing import Any, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.compat import kernels

_ROUND_ROWS = 64


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        # Detached, because autograd forbids changing in place a view that a Function returns.
        return kernels.product(rows, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Optional[Tensor], ...]:  # type: ignore[override]
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.t()) if needs_rows else None,
            grad.t() @ rows if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def linear(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """`F.linear`, by the fastest kernel in both directions."""
    if rows.dim() != 2 or rows.dtype != weight.dtype or not kernels.prefers_onednn(weight):
        return F.linear(rows, weight, bias)
    if torch.is_grad_enabled():
        return _OneDnnLinear.apply(rows, weight, bias)
    return kernels.product(rows, weight, bias)


class Linear(nn.Linear):
    """Xavier-initialised, or left untouched for a checkpoint to fill."""

    def __init__(self, inputs: int, outputs: int, bias: bool, initialize: bool = True) -> None:
        self._initialize = initialize
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        if self._initialize:
            nn.init.xavier_uniform_(self.weight)
            if self.bias is not None:
                nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Products:
    """Applies layers that share an input. Decoding substitutes one with packed weights."""

    dtype: Optional[torch.dtype] = None  # of the multiplication; None is the weights' own

    def __call__(self, rows: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        return [layer(rows) for layer in layers]


def as_bfloat16_block(rows: Tensor) -> Tensor:
    """`rows` in bfloat16, followed by enough rows of zeros for their number to be a round one.

    oneDNN compiles and keeps a kernel for each shape, and every batch has its own token count.
    """
    block = rows.new_empty(len(rows) + -len(rows) % _ROUND_ROWS, rows.size(1), dtype=torch.bfloat16)
    block[: len(rows)] = rows
    block[len(rows) :] = 0
    return block


class _Bfloat16Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        block, narrow_weight = as_bfloat16_block(rows), weight.bfloat16()
        ctx.save_for_backward(block, narrow_weight)
        return (block @ narrow_weight.t())[: len(rows)].to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Tensor, Optional[Tensor]]:  # type: ignore[override]
        block, narrow_weight = ctx.saved_tensors
        narrow_grad = as_bfloat16_block(grad)
        grad_weight = (narrow_grad.t() @ block).to(grad.dtype) if ctx.needs_input_grad[1] else None
        return (narrow_grad @ narrow_weight)[: len(grad)].to(grad.dtype), grad_weight


class Bfloat16Products(Products):
    """Multiplies in bfloat16. Weights, sums, norms and softmaxes stay in float32."""

    dtype = torch.bfloat16

    def __call__(self, rows: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        weight, bias = joined_weights(layers)
        joined = _Bfloat16Linear.apply(rows, weight)
        if bias is not None:
            joined += bias
        return joined.split([layer.out_features for layer in layers], 1) if layers[1:] else [joined]


def joined_weights(layers: Sequence[nn.Linear]) -> Tuple[Tensor, Optional[Tensor]]:
    if len(layers) == 1:
        return layers[0].weight, layers[0].bias
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.cat([layer.weight for layer in layers]), bias


PLAIN = Products()
