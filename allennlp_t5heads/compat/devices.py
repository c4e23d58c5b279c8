"""Whether this torch can use a GPU, and the settings that training on one needs."""

from contextlib import contextmanager
from typing import Iterator, Optional

import torch
from allennlp.common.checks import check_for_gpu
from allennlp.common.util import int_to_device

from allennlp_t5heads.errors import InputError, warn_once

IS_CLASSIC = torch.__version__.startswith("1.")
_REMEDY = (
    "Install the current stack (Python 3.11 or later), or torch 1.12.1+cu116 with torchvision "
    "0.13.1+cu116."
    if IS_CLASSIC
    else "For an old card or driver, install torch and torchvision built for CUDA 12.6 (cu126); "
    "for a new card, their latest builds."
)


def _obstacle(number: int) -> Optional[str]:
    """torch also counts a card that it has no kernels for, or whose driver is too old."""
    try:
        torch.ones(1, device=int_to_device(number)).add(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            return f"GPU {number} has no free memory. Stop what is using it, or name another."
        reason = str(error).strip().partition("\n")[0]
        return f"torch {torch.__version__} cannot use GPU {number} ({reason}). {_REMEDY}"
    return None


def require_device(number: int) -> None:
    """Refuse a `cuda_device` that is absent, or that cannot run one operation."""
    check_for_gpu(number)
    obstacle = None if int_to_device(number).type == "cpu" else _obstacle(number)
    if obstacle:
        raise InputError(obstacle)


def chosen_device(number: Optional[int]) -> int:
    """None is the first GPU that works, or else the CPU."""
    if number is not None:
        return number
    for number in range(torch.cuda.device_count()):
        obstacle = _obstacle(number)
        if obstacle is None:
            return number
        warn_once(f"{obstacle} Training goes on without that GPU.")
    return -1


@contextmanager
def tensor_float_32(device: torch.device) -> Iterator[None]:
    """Let a GPU round the factors of float32 products to 11 bits, unless the program has chosen."""
    matmul, has_names = torch.backends.cuda.matmul, hasattr(torch.backends, "fp32_precision")
    is_chosen = matmul.fp32_precision != "none" if has_names else matmul.allow_tf32
    if is_chosen or device.type == "cpu":
        yield
        return
    matmul.allow_tf32 = True  # It sets both. The newer setting alone makes reading this one fail.
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        if has_names:
            matmul.fp32_precision = "none"
