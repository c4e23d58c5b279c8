"""Matrices that an archive stores in int8 or bfloat16."""

import logging
from typing import Any, Dict, Mapping, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.checkpoints.weight_files import first_not_finite
from allennlp_t5heads.checkpoints.weight_names import Tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.integers import ROTATION, IntegerLinear, Panels, padded

logger = logging.getLogger(__name__)

_INT8_PARTS = ("integers", "scales", "shape")  # each follows the weight's name


def narrowed(weights: Mapping[str, Tensor], precision: str) -> Tensors:
    """The tensors to store. Norms, biases and tables of positions are small, and stay whole."""
    stored = {}
    for name, weight in weights.items():
        is_matrix = weight.dim() == 2 and name.endswith(".weight") and "relative" not in name
        if not is_matrix:
            stored[name] = weight
        elif precision == "bfloat16":
            stored[name] = weight.bfloat16()
        else:
            layer = IntegerLinear.rounding(weight, 8, Panels())
            parts = layer.integers.flatten(1), layer.scales, torch.tensor(weight.shape)
            stored.update(zip((f"{name}.{part}" for part in _INT8_PARTS), parts))
    return stored


def split_off_narrow(
    tensors: Tensors, precision: str, origin: str, to_predict: bool
) -> Tuple[Tensors, Dict[str, Any]]:
    """Ordinary tensors, and `to_predict` the blocks' matrices in the form that they have."""
    narrow: Dict[str, Any] = {
        name: tensors.pop(name) for name in list(tensors) if tensors[name].dtype == torch.bfloat16
    }
    for name in [name.rpartition(".")[0] for name in tensors if name.endswith(".integers")]:
        parts = (tensors.pop(f"{name}.{part}", torch.zeros(0)) for part in _INT8_PARTS)
        narrow[name] = _checked(f"{origin}: {name}", *parts)
    if not to_predict:
        logger.warning(
            f"{origin} stores its weights in {precision}, so this works on rounded weights. The "
            "float32 ones are only in the model that it was made from."
        )
    for name, weight in list(narrow.items()):
        is_tensor = isinstance(weight, Tensor)
        if not (to_predict and ".blocks." in name) or (
            is_tensor and first_not_finite({name: weight})
        ):
            del narrow[name]
            tensors[name] = weight if is_tensor else weight.restored()
    return tensors, narrow


def _checked(what: str, integers: Tensor, scales: Tensor, shape: Tensor) -> IntegerLinear:
    is_shape = shape.dtype == torch.int64 and shape.shape == (2,) and bool(shape.min() > 0)
    sizes = tuple(padded(size, ROTATION) for size in shape.tolist()) if is_shape else (-1,)
    is_whole = (integers.dtype, integers.shape) == (torch.int8, sizes)
    is_whole &= (scales.dtype, scales.shape) == (torch.float32, sizes[:1])
    if not (is_whole and scales.isfinite().all() and integers.min() > -128):
        raise InputError(
            f"{what} is damaged: its integers, scales and shape do not fit together. Copy the "
            "archive again, or import the float32 model anew."
        )
    integers, (outputs, inputs) = integers.contiguous()[:, :, None, None], shape.tolist()
    return IntegerLinear(outputs, inputs, integers, scales.contiguous(), 8, Panels())
