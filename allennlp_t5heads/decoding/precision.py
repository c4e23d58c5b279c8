"""The precisions that a model runs in."""

import logging

import torch

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.compat.int8_kernels import integer_kernel
from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

PRECISIONS = ("float32", "bfloat16", "int8")


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(
            f"precision is {precision!r}, but must be one of {', '.join(PRECISIONS)}. "
            "There is no float16, because T5's activations overflow it."
        )


def warn_if_slow(precision: str, device: torch.device) -> None:
    if precision == "bfloat16" and not kernels.has_native_bfloat16(device):
        logger.warning(
            "This processor has no bfloat16 instructions that torch can use, so bfloat16 will be "
            'about three times slower than float32. Set precision to "float32".'
        )
    if precision == "int8" and not has_int8(device):
        logger.warning("This torch has no int8 kernel for this device, so float32 is used.")


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and integer_kernel() is not None
