"""Matrices that an archive stores in int8 or bfloat16."""

from functools import lru_cache, partial
from typing import Optional

import torch
from torch import Tensor

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.integers import ROTATION, IntegerLinear, LazyIntegers, Panels, padded
from allennlp_t5heads.layers.lazy import Entries, LazyTensor


def narrowed(weights: Entries, precision: str) -> Entries:
    """The tensors to store. Norms, biases and tables of positions are small, and stay whole."""

    @lru_cache(maxsize=1)  # A matrix's integers and scales are written one after the other.
    def layer(name: str) -> IntegerLinear:
        return LazyIntegers.rounding(weights[name]).layer()

    def part(name: str, key: str, *shape: int) -> Tensor:
        return getattr(layer(name), key).view(shape)

    stored = {}
    for name, weight in weights.items():
        is_matrix = weight.dim() == 2 and name.endswith(".weight") and "relative" not in name
        if not is_matrix:
            stored[name] = weight
        elif precision == "bfloat16":
            stored[name] = weight.to(torch.bfloat16)
        else:
            sizes = [padded(size, ROTATION) for size in weight.shape]
            parts = ("integers", sizes, torch.int8), ("scales", sizes[:1], torch.float32)
            for key, shape, dtype in parts:
                stored[f"{name}.{key}"] = LazyTensor(shape, dtype, partial(part, name, key, *shape))
            stored[f"{name}.shape"] = LazyTensor.of(torch.tensor(weight.shape))
    return stored


def with_integers_joined(stored: Entries, origin: str) -> Entries:
    """Each int8 matrix as one entry under its own name, in place of its three tensors."""
    rest, tensors = dict(stored), {}
    for name in stored:
        matrix, _, key = name.rpartition(".")
        if key == "integers":
            scales, shape = (rest.pop(f"{matrix}.{part}", None) for part in ("scales", "shape"))
            tensors[matrix] = _joined(f"{origin}: {matrix}", rest.pop(name), scales, shape)
    return {**tensors, **rest}


def _joined(
    what: str, integers: LazyTensor, scales: Optional[LazyTensor], shape: Optional[LazyTensor]
) -> LazyTensor:
    def require(condition: object) -> None:
        if not condition:
            raise InputError(
                f"{what} is damaged: its integers, scales and shape do not fit together. Copy the "
                "archive again, or import the float32 model anew."
            )

    require(scales is not None and shape is not None)
    assert scales is not None and shape is not None
    require((shape.dtype, shape.shape) == (torch.int64, (2,)))
    outputs, inputs = shape.read().tolist()
    sizes = padded(outputs, ROTATION), padded(inputs, ROTATION)
    require(min(outputs, inputs) > 0 and (integers.dtype, integers.shape) == (torch.int8, sizes))
    require((scales.dtype, scales.shape) == (torch.float32, sizes[:1]))

    def layer() -> IntegerLinear:
        whole, units = integers.read(), scales.read()
        require(units.isfinite().all() and whole.min() > -128)
        return IntegerLinear(outputs, inputs, whole[:, :, None, None], units, 8, Panels())

    return LazyIntegers((outputs, inputs), layer)
