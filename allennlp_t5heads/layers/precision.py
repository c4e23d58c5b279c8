"""The precisions that a model runs in. bfloat16 is `torch.autocast`, so any module follows it."""

from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ContextManager, Iterator, Tuple

import torch

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.errors import InputError, warn_once

PRECISIONS = ("float32", "bfloat16", "int8")
FLOAT32_BYTES = 4


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(
            f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}. "
            "There is no float16, because T5's activations overflow it."
        )


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """What the residual stream, norms and softmax are in, beside weights of this type."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(wide_type(values.dtype))


def _halved(saved: torch.Tensor) -> Tuple[torch.Tensor, torch.dtype]:
    is_activation = saved.dtype == torch.float32 and saved.dim() > 1 and saved.size(-1) > 1
    return saved.detach().bfloat16() if is_activation else saved.detach(), saved.dtype


def _restored(kept: Tuple[torch.Tensor, torch.dtype]) -> torch.Tensor:
    return kept[0].to(kept[1])


@contextmanager
def multiplying_in(precision: str, device: torch.device, held: str = "float32") -> Iterator[None]:
    """The context for a pass over whole texts. int8 is for the search alone.

    Where bfloat16 would be slow, weights that are `held` in it are widened for each product. That,
    like a CPU's attention, works in float32, so what it keeps for the backward pass is rounded.
    """
    is_held = held == precision == "bfloat16"
    is_widened = is_held and not kernels.has_native_bfloat16(device)
    with ExitStack() as contexts:
        if is_widened or (is_held and device.type == "cpu"):
            contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(_halved, _restored))
        if precision == "bfloat16" and not is_widened:
            contexts.enter_context(_autocast(device))
        yield


def _autocast(device: torch.device) -> ContextManager[Any]:
    if device.type == "cpu" and kernels.rounds_each_term():
        warn_once("This torch's bfloat16 sums are too coarse here, so products stay in float32.")
        return nullcontext()
    if not kernels.has_native_bfloat16(device):
        warn_once(
            "This processor has no bfloat16 instructions that torch can use, so bfloat16 will be "
            'about three times slower than float32. Set precision to "float32".'
        )
    try:
        # No cache: a weight first cast without gradients would go on without them.
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    except RuntimeError as error:
        raise InputError(
            f'torch cannot compute in bfloat16 on {device} ({error}). Set precision to "float32".'
        ) from error


def without_autocast(device: torch.device) -> ContextManager[Any]:
    if kernels.autocast_dtype(device) is None:
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
