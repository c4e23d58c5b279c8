"""The linear layer, which takes the fastest kernel that a CPU has in both directions."""

from typing import Any, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.layers.precision import wide_type, without_autocast

_ROUND_ROWS = 64
_WIDENED_AT_ONCE = 1 << 21  # weights
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)


class Linear(nn.Linear):
    """Xavier-initialised, or only a shape on the meta device, for a checkpoint to fill."""

    def __init__(self, inputs: int, outputs: int, bias: bool, initialize: bool = True) -> None:
        super().__init__(inputs, outputs, bias, device=None if initialize else "meta")

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.xavier_uniform_(self.weight)
            if self.bias is not None:
                nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def linear(input: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    dtype = kernels.autocast_dtype(weight.device) or wide_type(weight.dtype)
    is_widened = weight.dtype == torch.bfloat16 != dtype
    is_usual = kernels.on_cpu(weight) and weight.dtype in (torch.float32, torch.bfloat16)
    if is_widened and input.dim() != 2:
        rows = _Product.apply(input.reshape(-1, input.size(-1)), weight, bias, dtype)
        return rows.view(*input.shape[:-1], len(weight))
    if is_widened or (is_usual and input.dim() == 2):
        return _Product.apply(input, weight, bias, dtype)
    return F.linear(input, weight, bias)


def product(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """`rows @ weight.T + bias` in the type of `rows`, outside autograd.

    A large bfloat16 weight is widened a block at a time, so that no whole copy of it exists.
    """
    dtype = rows.dtype
    if (
        weight.dtype != torch.bfloat16
        or dtype == weight.dtype
        or weight.numel() <= _WIDENED_AT_ONCE
    ):
        return kernels.product(rows, weight.to(dtype), None if bias is None else bias.to(dtype))
    if weight.stride(0) == 1:  # transposed, so that a block of inputs lies together in memory
        size, result = (
            max(1, _WIDENED_AT_ONCE // len(weight)),
            rows.new_zeros(len(rows), len(weight)),
        )
        for some, block in zip(rows.split(size, 1), weight.split(size, 1)):
            result.addmm_(some, block.to(dtype).t())
    else:
        size = max(1, _WIDENED_AT_ONCE // weight.size(1))
        result = rows.new_empty(len(rows), len(weight))
        for some, block in zip(result.split(size, 1), weight.split(size)):
            some.copy_(kernels.product(rows, block.to(dtype)))
    return result if bias is None else result.add_(bias)


def narrowed(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`rows` in `dtype`. Narrow ones on a CPU are followed by rows of zeros, to a round number.

    oneDNN compiles and keeps a kernel for each shape, and every batch has its own token count.
    """
    if dtype in (torch.float32, torch.float64) or not kernels.on_cpu(rows):
        return rows.to(dtype)
    block = rows.new_empty(len(rows) + -len(rows) % _ROUND_ROWS, rows.size(1), dtype=dtype)
    block[: len(rows)] = rows
    block[len(rows) :] = 0
    return block


class _Product(torch.autograd.Function):
    """Multiplies in `dtype`. It keeps no copy of the weight, and no input for a frozen one."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Optional[Tensor], dtype: torch.dtype
    ) -> Tensor:
        block = narrowed(rows, dtype)
        ctx.save_for_backward(block if ctx.needs_input_grad[1] else None, weight)
        result = product(block, weight, bias)
        # Detached, because autograd forbids changing in place a view that a Function returns.
        return result[: len(rows)].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Optional[Tensor], ...]:  # type: ignore[override]
        block, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_block = narrowed(grad, grad.dtype)
        with without_autocast(grad.device):
            return (
                product(grad_block, weight.t())[: len(grad)] if needs_rows else None,
                grad_block.t() @ block if needs_weight else None,
                grad.sum(0, dtype=wide_type(weight.dtype)) if needs_bias else None,
                None,
            )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its `forward`."""
    own, everyones = vars(module), vars(nn.modules.module)
    return any(map(own.get, _HOOKS)) or any(map(everyones.get, _GLOBAL_HOOKS))


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` does just what `kind` does, so that a shortcut may stand for it."""
    return type(module) is kind and "forward" not in vars(module) and not has_hooks(module)
