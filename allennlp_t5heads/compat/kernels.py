"""The fastest matrix products and fused kernels that this torch and this processor offer.

Each is probed once, by running it. Every caller works without it, in plain PyTorch.
"""

import inspect
from functools import lru_cache
from typing import Any, Callable, Dict, Iterable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]

# oneDNN compiles a kernel for each number of rows, which a smaller weight does not pay back.
_ONEDNN_MIN_WEIGHT = 1 << 17
_FEW_ROWS = 64
_LONG_SUM, _TERMS_AT_ONCE = 4096, 1024


def _has_instructions(name: str) -> bool:
    return getattr(torch.cpu, f"_is_{name}_supported", bool)()


# With these instructions, oneDNN multiplies many float32 rows 1.4 times as fast as torch's default
# library. With others the default is level or ahead. Measuring would make runs differ in rounding.
_ONEDNN_LEADS_ON_MANY_ROWS = _has_instructions("avx512_bf16") and not _has_instructions("amx_tile")


def on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _onednn_product(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


@lru_cache(maxsize=None)
def _onednn_works(dtype: torch.dtype) -> bool:
    ones = torch.ones(2, 64, dtype=dtype)
    try:
        return bool((_onednn_product(ones, ones) == 64).all())
    except (AttributeError, RuntimeError):
        return False


def prefers_onednn(weight: Tensor) -> bool:
    return (
        on_cpu(weight)
        and weight.numel() >= _ONEDNN_MIN_WEIGHT
        and weight.dtype in (torch.float32, torch.bfloat16)
        and _onednn_works(weight.dtype)
    )


def _with_round_rows(multiply: Product, rows: Tensor) -> Tensor:
    """oneDNN keeps a kernel of nearly a megabyte for each shape, so let it see few of them."""
    count = rows.size(0)
    spare = -count % (1 if count < 4 else 4 if count <= 32 else 8 if count <= 128 else 32)
    return multiply(F.pad(rows, (0, 0, 0, spare)))[:count] if spare else multiply(rows)


def _in_short_sums(rows: Tensor, weight: Tensor) -> Tensor:
    """From torch 2.16, oneDNN adds all terms in a chain, which loses a vocabulary's small ones."""
    result = rows.new_zeros(len(rows), len(weight))
    for some, block in zip(rows.split(_TERMS_AT_ONCE, 1), weight.split(_TERMS_AT_ONCE, 1)):
        result += _onednn_product(some.contiguous(), block)
    return result


def product(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """`rows @ weight.T + bias`, outside autograd."""
    can_swap = len(rows) <= _FEW_ROWS and bias is None and weight.is_contiguous()
    if not prefers_onednn(weight) or not (can_swap or _ONEDNN_LEADS_ON_MANY_ROWS):
        return F.linear(rows, weight, bias)
    is_backward = bias is None and weight.dtype == torch.float32 and weight.t().is_contiguous()
    if is_backward and rows.size(1) > _LONG_SUM:
        return _with_round_rows(lambda rows: _in_short_sums(rows, weight), rows)
    if not can_swap or len(rows) == 1:
        return _with_round_rows(lambda rows: _onednn_product(rows, weight, bias), rows)
    # The kernel rearranges its second operand at each call, so that should be the small one.
    swapped = _with_round_rows(lambda rows: _onednn_product(weight, rows.contiguous()).t(), rows)
    return swapped.contiguous()


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type != "cpu" or _has_instructions("avx512_bf16") or _has_instructions("amx_tile")


@lru_cache(maxsize=None)
def rounds_each_term() -> bool:
    """Without AVX-512, torch 1.12 keeps the sums of a CPU's bfloat16 product in bfloat16."""
    ones = torch.ones(8, 1024, dtype=torch.bfloat16, device="cpu")
    return bool((ones @ ones.t() != 1024).any())


def autocast_dtype(device: torch.device) -> Optional[torch.dtype]:
    """What `torch.autocast` now multiplies in on this device, or None outside it."""
    if hasattr(torch, "get_autocast_dtype"):
        is_enabled = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_enabled else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


HAS_FUSED_ATTENTION = hasattr(torch.backends.cuda, "enable_cudnn_sdp")  # from torch 2.3


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, addend: Tensor, rate: float, scale: float
) -> Tensor:
    """By any of torch's kernels but cuDNN's, which makes a plan for each new shape.

    It also refuses a bias that needs gradients. A checkpointed block's first pass needs none, so
    its second would take another kernel, with other dropout masks.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(queries, keys, values, addend, rate, scale=scale)
    finally:
        if was_enabled:  # Otherwise another thread may be about to turn it on again.
            torch.backends.cuda.enable_cudnn_sdp(True)


def fastest_adamw_options(parameters: Iterable[Tensor]) -> Dict[str, Any]:
    """Ask for AdamW's single-pass kernel if it runs on these parameters' devices."""
    if "fused" not in inspect.signature(torch.optim.AdamW).parameters:
        return {}
    try:
        for device in {parameter.device for parameter in parameters}:
            probe = torch.zeros(1, device=device, requires_grad=True)
            probe.grad = torch.zeros_like(probe)
            torch.optim.AdamW([probe], fused=True).step()
    except RuntimeError:
        return {}
    return {"fused": True}
