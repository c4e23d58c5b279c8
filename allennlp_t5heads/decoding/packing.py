"""Weights laid out once for the kernels that decoding runs on them again and again."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor, nn

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.layers.linear import Linear, Products, joined_weights


class _Packed(NamedTuple):
    multiply: Optional[kernels.Product]  # None: call the layers themselves
    sizes: List[int]
    state: List[Any]


class PackedProducts(Products):
    """Joins the layers that share an input into one product, and packs it when first used."""

    def __init__(self) -> None:
        self._packed: Dict[Tuple[nn.Linear, ...], _Packed] = {}

    def __call__(self, rows: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        packed = self._packed.get(layers)
        if packed is None:
            multiply = self.pack(layers) if all(map(is_plain, layers)) else None
            sizes = [layer.out_features for layer in layers]
            packed = self._packed[layers] = _Packed(multiply, sizes, state_of(layers))
        if packed.multiply is None:
            return super().__call__(rows, *layers)
        joined = packed.multiply(rows)
        return (joined,) if len(layers) == 1 else joined.split_with_sizes(packed.sizes, 1)

    def pack(self, layers: Sequence[nn.Linear]) -> Optional[kernels.Product]:
        if not kernels.has_onednn(layers[0].weight):
            return None
        return kernels.packed_product(*joined_weights(layers))

    def forget_changed(self) -> None:
        """Drop what was packed from weights that have changed since."""
        for layers, packed in list(self._packed.items()):
            if packed.state != state_of(layers):
                del self._packed[layers]


class PackedBfloat16Products(PackedProducts):
    dtype = torch.bfloat16

    def pack(self, layers: Sequence[nn.Linear]) -> kernels.Product:
        weight, bias = joined_weights(layers)
        multiply = kernels.packed_product(weight.bfloat16(), None)
        if bias is None:
            return lambda rows: multiply(rows.bfloat16()).to(rows.dtype)
        return lambda rows: multiply(rows.bfloat16()) + bias


def is_plain(layer: nn.Module) -> bool:
    """A hook or an adapter would be skipped by a packed copy."""
    return type(layer) is Linear and not (layer._forward_hooks or layer._forward_pre_hooks)


def state_of(layers: Sequence[nn.Module]) -> List[Any]:
    """Changes when the layers do. The sums notice writes through `.data`, which torch does not."""
    weights = [weight for layer in layers for weight in layer.parameters()]
    marks = [(w.data_ptr(), w.is_inference() or w._version, float(w.sum())) for w in weights]
    return [*map(is_plain, layers), *marks]
