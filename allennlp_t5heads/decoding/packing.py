"""Frozen copies of linear layers, in the form that a precision's fastest kernel reads."""

from typing import Any, Optional, Sequence, Tuple

import torch
from torch import Tensor, nn

from allennlp_t5heads.compat import kernels
from allennlp_t5heads.compat.serialization import release_file_pages
from allennlp_t5heads.decoding.int8 import Int8Matrix
from allennlp_t5heads.layers.linear import Linear, has_hooks, is_plain

Weights = Tuple[Tensor, Optional[Tensor]]  # a matrix [outputs, inputs] and its bias

_ROTATION_BLOCK = 32


def is_packable(layer: nn.Module) -> bool:
    """Whether one matrix does all that calling `layer` does: it is plain, or has a plain LoRA."""
    if type(layer).__module__ != "peft.tuners.lora.layer":
        return is_plain(layer, Linear)
    lora: Any = layer
    is_unusual = lora.training or lora.lora_variant or any(lora.lora_bias.values())
    has_hooked_part = any(map(has_hooks, lora.modules()))
    return is_plain(lora.base_layer, Linear) and not (is_unusual or has_hooked_part)


def weights_of(layer: Any) -> Weights:
    """A packable layer's weights, with its active adapters merged in."""
    if isinstance(layer, Linear):
        return layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
    weight, bias = weights_of(layer.base_layer)
    if not (layer.merged or layer.disable_adapters):
        for name in layer.active_adapters:
            if name in layer.lora_A:
                weight = weight + layer.get_delta_weight(name)
    return weight, bias


def packed(layers: Sequence[nn.Module], precision: str) -> kernels.Product:
    """One product for layers that share an input. Their outputs lie side by side."""
    weights, biases = zip(*map(weights_of, layers))
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = None
    if any(part is not None for part in biases):
        bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in zip(weights, biases)])
    multiply = _product(weight, bias, precision)
    for original in weights:
        release_file_pages(original)
    return multiply


def _product(weight: Tensor, bias: Optional[Tensor], precision: str) -> kernels.Product:
    if precision == "float32":
        return kernels.packed_product(weight, bias)
    multiply = Int8Matrix(weight, _ROTATION_BLOCK) if precision == "int8" else _bfloat16(weight)
    return multiply if bias is None else lambda rows: multiply(rows).add_(bias)


def _bfloat16(weight: Tensor) -> kernels.Product:
    multiply = kernels.packed_product(weight.bfloat16(), None)
    return lambda rows: multiply(rows.bfloat16()).to(rows.dtype)


class PackedLinear(nn.Module):
    """Stands where a linear layer stood."""

    def __init__(self, layer: Any, precision: str) -> None:
        super().__init__()
        self.multiply = packed([layer], precision)
        self.weight = layer.weight.detach()  # for the variants that ask for its type

    def forward(self, rows: Tensor) -> Tensor:
        return self.multiply(rows)
