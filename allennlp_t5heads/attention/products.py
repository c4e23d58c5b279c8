"""How the layers multiply by their weights: the one place where precision and kernels differ."""

from typing import Any, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.compat import kernels


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return kernels.product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Optional[Tensor], ...]:  # type: ignore[override]
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.t()) if needs_rows else None,
            linear(grad.t(), rows.t()) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def linear(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """`F.linear`, by the fastest kernel in both directions."""
    if rows.dim() != 2 or rows.dtype != weight.dtype or not kernels.prefers_onednn(rows, weight):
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


class Bfloat16Products(Products):
    """Multiplies in bfloat16. Weights, sums, norms and softmaxes stay in float32."""

    dtype = torch.bfloat16

    def __call__(self, rows: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        narrow = rows.bfloat16()
        results = [F.linear(narrow, layer.weight.bfloat16()).to(rows.dtype) for layer in layers]
        return [
            result if layer.bias is None else result + layer.bias
            for result, layer in zip(results, layers)
        ]


PLAIN = Products()
