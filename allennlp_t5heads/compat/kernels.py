"""The fastest matrix products and fused kernels that this torch and this processor offer.

Each is probed once, by running it. Every caller works without it, in plain PyTorch.
"""

import inspect
from functools import lru_cache, partial
from typing import Any, Callable, Dict, Iterable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]

# oneDNN compiles a kernel for each number of rows, which a smaller weight does not pay back.
_ONEDNN_MIN_WEIGHT = 1 << 17
_TYPICAL_ROWS = 32
_FEW_ROWS = 64


def _has_instructions(name: str) -> bool:
    return getattr(torch.cpu, f"_is_{name}_supported", bool)()


# With these instructions, oneDNN multiplies many float32 rows 1.4 times as fast as torch's default
# library. With others the default is level or ahead. Measuring would make runs differ in rounding.
_ONEDNN_LEADS_ON_MANY_ROWS = _has_instructions("avx512_bf16") and not _has_instructions("amx_tile")
# On the other processors with AVX-512, that library is a third faster on a step's packed products.
_MKL_LEADS_ON_PACKED = _has_instructions("avx512") and not _ONEDNN_LEADS_ON_MANY_ROWS


def on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def _onednn_product(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def _onednn_pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


@lru_cache(maxsize=None)
def _onednn_works(dtype: torch.dtype) -> bool:
    ones = torch.ones(2, 64, dtype=dtype)
    try:
        return bool((_onednn_product(ones, _onednn_pack(ones)) == 64).all())
    except (AttributeError, RuntimeError):
        return False


def has_onednn(weight: Tensor) -> bool:
    return (
        on_cpu(weight)
        and weight.dtype in (torch.float32, torch.bfloat16)
        and _onednn_works(weight.dtype)
    )


def prefers_onednn(weight: Tensor) -> bool:
    return weight.numel() >= _ONEDNN_MIN_WEIGHT and has_onednn(weight)


def _with_round_rows(multiply: Product, rows: Tensor) -> Tensor:
    """oneDNN keeps a kernel of nearly a megabyte for each shape, so let it see few of them."""
    count = rows.size(0)
    spare = -count % (1 if count < 4 else 4 if count <= 32 else 8 if count <= 128 else 32)
    return multiply(F.pad(rows, (0, 0, 0, spare)))[:count] if spare else multiply(rows)


def product(rows: Tensor, weight: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    """`rows @ weight.T + bias`, outside autograd."""
    can_swap = len(rows) <= _FEW_ROWS and bias is None and weight.is_contiguous()
    if not prefers_onednn(weight) or not (can_swap or _ONEDNN_LEADS_ON_MANY_ROWS):
        return F.linear(rows, weight, bias)
    if not can_swap or len(rows) == 1:
        return _with_round_rows(lambda rows: _onednn_product(rows, weight, bias), rows)
    # The kernel rearranges its second operand at each call, so that should be the small one.
    swapped = _with_round_rows(lambda rows: _onednn_product(weight, rows.contiguous()).t(), rows)
    return swapped.contiguous()


def _mkl_packed(weight: Tensor, bias: Optional[Tensor]) -> Product:
    multiply = torch.ops.mkl._mkl_linear.default
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    # Told that it was packed for this many rows, the kernel reads only the original's shape.
    shape = weight.new_empty(()).expand(weight.shape)
    return lambda rows: multiply(rows, packed, shape, bias, rows.numel() // rows.size(-1))


@lru_cache(maxsize=None)
def _mkl_works() -> bool:
    """Whether one packing serves any number of rows, which MKL does not promise."""
    weight = torch.arange(200 * 300.0).view(200, 300) % 7
    try:
        multiply = _mkl_packed(weight, None)
        return all(multiply(weight[:n]).equal(weight[:n] @ weight.t()) for n in (1, 3, 32, 200))
    except (AttributeError, RuntimeError):
        return False


def packed_product(weight: Tensor, bias: Optional[Tensor]) -> Product:
    """`product` with a copy of the weight laid out once in the order that the kernel reads."""
    if _MKL_LEADS_ON_PACKED and on_cpu(weight) and weight.dtype == torch.float32 and _mkl_works():
        return _mkl_packed(weight, bias)
    if not has_onednn(weight):
        return lambda rows: F.linear(rows, weight, bias)
    packed = _onednn_pack(weight)
    return partial(_with_round_rows, lambda rows: _onednn_product(rows, packed, bias))


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type != "cpu" or _has_instructions("avx512_bf16") or _has_instructions("amx_tile")


def autocast_dtype(device: torch.device) -> Optional[torch.dtype]:
    """What `torch.autocast` now multiplies in on this device, or None outside it."""
    if hasattr(torch, "get_autocast_dtype"):
        is_enabled = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_enabled else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def _has_fused_attention() -> bool:
    try:
        ones = torch.ones(1, 1, 1, 1)
        F.scaled_dot_product_attention(ones, ones, ones, scale=1.0)
    except (AttributeError, TypeError):
        return False
    return True


HAS_FUSED_ATTENTION = _has_fused_attention()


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
