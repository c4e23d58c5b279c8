"""Describes a module's layers to the engine, with every shape checked.

Float32 weights are read where the module holds them. So the model holds them once, and the engine
sees any change. Only narrower and merged weights are copies, which are kept while they are true.
"""

import math
import threading
from ctypes import byref, c_int64, c_void_p
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

import numpy
import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.dot_product import DotProductAttention, bucket_table
from allennlp_t5heads.engine import library as c
from allennlp_t5heads.layers.linear import Linear, has_hooks, is_plain
from allennlp_t5heads.layers.norms import LayerNorm, RmsNorm
from allennlp_t5heads.layers.precision import without_autocast
from allennlp_t5heads.modules.block import ACTIVATIONS, Block, FeedForward, Sublayer
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import Stack

_FORMATS = {"float32": c.FLOAT32, "bfloat16": c.BFLOAT16, "int8": c.INT8}
_MOST_INPUTS = 1 << 16  # of a matrix, so that its sums of integers fit in 32 bits
_SPARE_INT8_TOKENS = 7
_LINE = 64  # bytes


class UnsupportedError(Exception):
    """Only the modules themselves can run this model."""


def _require(condition: Any) -> None:
    if not condition:
        raise UnsupportedError


def padded(count: int, size: int) -> int:
    return count + -count % size


def aligned(count: int, dtype: Any, allocate: Any = numpy.empty) -> numpy.ndarray:
    """An array that starts on a cache line."""
    size = count * numpy.dtype(dtype).itemsize
    memory = allocate(size + _LINE, numpy.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size].view(dtype)


class Copy(NamedTuple):
    origin: Any  # a value that changes when the layer's weights do
    weights: numpy.ndarray
    scales: Optional[numpy.ndarray] = None


class Copies:
    """What one module's searches share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.kept: Dict[Tuple[int, int], Copy] = {}  # by a layer's id and the copy's format


class Weights:
    """Raises `UnsupportedError` for a hook, a user's class, or an attention other than T5's."""

    def __init__(
        self,
        module: EncoderDecoder,
        precision: str,
        vocabulary: int,
        library: c.Library,
        copies: Copies,
    ) -> None:
        self.library, self._format = library, _FORMATS[precision]
        self.width = self.widest = module.geometry.hidden_size
        # The entries that a token takes in an encoder layer's cache, and in the decoder's two.
        self.entries = {"encoder": 0, "own": 0, "cross": 0}
        self.cache_type = numpy.float32 if precision == "float32" else numpy.uint16
        self._arrays: List[numpy.ndarray] = []  # all that the structs point to
        with copies.lock, torch.no_grad(), without_autocast(module.device):
            self._old, self._copies = copies.kept, {}  # type: ignore[var-annotated]
            self.encoder, self.decoder = self._stack(module.encoder), self._stack(module.decoder)
            self.tables = [self._table(stack) for stack in (module.encoder, module.decoder)]
            self.output = self._output(module, vocabulary)
            copies.kept = self._old = self._copies

    def _array(self, tensor: Tensor, *shape: int) -> numpy.ndarray:
        """The tensor's own memory, which torch can then no longer resize."""
        _require(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32)
        _require(tensor.device.type == "cpu" and tensor.shape == shape and tensor.numel())
        return tensor.detach().contiguous().numpy()

    def _address(self, array: Optional[numpy.ndarray]) -> Optional[int]:
        if array is None:
            return None
        self._arrays.append(array)
        return array.ctypes.data

    def _vector(self, tensor: Optional[Tensor], size: int) -> Optional[int]:
        return None if tensor is None else self._address(self._array(tensor, size))

    def _table(self, stack: Stack) -> numpy.ndarray:
        table: Any = stack.token_embeddings
        _require(is_plain(table, nn.Embedding) and table.max_norm is None)
        return self._array(table.weight, len(table.weight), self.width)

    def _stack(self, stack: Any) -> Any:
        _require(is_plain(stack, Stack) and not stack.training and len(stack.blocks))
        _require(not has_hooks(stack.positions))
        layers, bias = (c.Layer * len(stack.blocks))(), None
        for layer, block in zip(layers, stack.blocks):
            # Gradient checkpointing replaces a block's `forward`, and has no part in decoding.
            _require(type(block) is Block and not has_hooks(block))
            first, *middle, last = block.layer
            _require(len(middle) == (stack.side == "target"))
            bias = self._bias_table(first.self_attention, bias)
            site = "own" if middle else "encoder"
            layer.own = self._attention(first, first.self_attention, site, bias)
            for cross in middle:
                layer.cross = self._attention(cross, cross.enc_dec_attention, "cross", None)
            layer.feed_forward = self._feed_forward(last)
        return c.Stack(layers, self._norm(stack.final_layer_norm), len(layers), self.width)

    def _norm(self, norm: Any) -> Any:
        if is_plain(norm, nn.Identity):
            return c.Norm()
        if is_plain(norm, RmsNorm):
            return c.Norm(self._vector(norm.weight, self.width), None, norm.epsilon)
        _require(is_plain(norm, LayerNorm))
        return c.Norm(*(self._vector(v, self.width) for v in (norm.weight, norm.bias)), norm.eps)

    def _norms(self, sublayer: Any) -> Tuple[Any, Any]:
        _require(type(sublayer) is Sublayer and not sublayer.training)
        norm = self._norm(sublayer.layer_norm)
        return (norm, c.Norm()) if sublayer.norm_first else (c.Norm(), norm)

    def _bias_table(self, attention: Any, earlier: Any) -> Optional[numpy.ndarray]:
        """[heads, offsets], going on for a stretch past the farthest offset that differs."""
        _require(type(attention) is DotProductAttention)
        buckets = attention.relative_attention_num_buckets
        if buckets is None:
            return earlier
        table, limit = attention.relative_attention_bias, attention.relative_attention_max_distance
        _require(is_plain(table, nn.Embedding))
        weight = self._array(table.weight, buckets, attention.num_original_heads)
        by_offset = bucket_table(buckets, limit, attention.is_decoder, table.weight.device).numpy()
        return weight.T.take(numpy.pad(by_offset, self.library.stretch, "edge"), axis=1)

    def _attention(self, sublayer: Any, attention: Any, site: str, bias: Any) -> Any:
        _require(is_plain(attention, DotProductAttention) and not attention.training)
        _require(not any(map(callable, vars(attention).values())))  # a method that was replaced
        heads, width = len(attention.heads), self.width
        sizes = attention.attention_head_size, attention.value_head_size
        keys, values = (heads * size for size in sizes)
        before = 0 if site == "encoder" else self.entries[site]
        entries = before + heads * sum(padded(size, self.library.keys) for size in sizes)
        self.entries[site] = max(self.entries[site], entries)
        return c.Attention(
            *self._norms(sublayer),
            self._matrix(attention.query, keys, width),
            self._matrix(attention.key, keys, width),
            self._matrix(attention.value, values, width),
            self._matrix(attention.output, width, values),
            None if bias is None else self._address(bias.take(attention.heads, axis=0)),
            attention.scale,
            heads,
            *sizes,
            0 if bias is None else bias.shape[1] // 2,
            site != "encoder" and self._format != c.FLOAT32,
            before,
        )

    def _feed_forward(self, sublayer: Any) -> Any:
        layer, activations = sublayer.ff_proj, list(ACTIVATIONS.values())
        _require(is_plain(layer, FeedForward) and not layer.training)
        _require(layer.activation in activations)
        inner = getattr(layer.wo, "in_features", 0)
        return c.FeedForward(
            *self._norms(sublayer),
            self._matrix(layer.wi_0 if layer.gated else layer.wi, inner, self.width),
            self._matrix(layer.wi_1, inner, self.width) if layer.gated else c.Matrix(),
            self._matrix(layer.wo, self.width, inner),
            activations.index(layer.activation),
        )

    def _output(self, module: EncoderDecoder, vocabulary: int) -> Any:
        size, is_int8 = module.geometry.vocab_size, self._format == c.INT8
        exact = self._matrix(module.lm_head, size, self.width, c.FLOAT32)
        _require(not exact.bias)
        form = c.INT8 if is_int8 else c.INT16
        screen = self._matrix(module.lm_head, size, self.width, form)
        scales: Any = self._copies[id(module.lm_head), form].scales
        offered, spare = min(vocabulary, size), _SPARE_INT8_TOKENS * is_int8
        return c.OutputLayer(
            screen, exact.weights, module.output_scale, scales.max(), offered, spare
        )

    def _matrix(self, layer: Any, outputs: int, inputs: int, form: Optional[int] = None) -> Any:
        base, adapters = _base_and_adapters(layer)
        _require(inputs <= _MOST_INPUTS)
        self.widest = max(self.widest, inputs, outputs if form is None else 0)
        form = self._format if form is None else form
        copy = Copy(None, self._array(base.weight, outputs, inputs))
        if adapters or form != c.FLOAT32:
            origin = [self.library.kernels, *map(_fingerprint, layer.parameters())]
            origin += [(name, layer.scaling[name]) for name in adapters]
            key = id(layer), form
            if key in self._old and self._old[key].origin != origin:
                del self._old[key]  # so that two are never in memory at once
            copy = self._old.get(key) or Copy(origin, *self._packed(layer, copy.weights, form))
            self._copies[key] = copy
        addresses = self._address(copy.weights), self._address(copy.scales)
        return c.Matrix(*addresses, self._vector(base.bias, outputs), inputs, outputs, form)

    def _packed(self, layer: Any, weights: numpy.ndarray, form: int) -> Tuple[numpy.ndarray, ...]:
        for name in _base_and_adapters(layer)[1]:
            weights = weights + self._array(layer.get_delta_weight(name), *weights.shape)
        if form == c.FLOAT32:
            return (weights,)
        if form == c.BFLOAT16:
            return (torch.from_numpy(weights).bfloat16().view(torch.int16).numpy(),)
        library, threads = self.library, torch.get_num_threads()
        outputs, inputs = weights.shape
        shape = padded(outputs, library.panel), padded(inputs, library.rotation)
        integers = aligned(math.prod(shape), "i1" if form == c.INT8 else "i2", numpy.zeros)
        scales, room = numpy.zeros(shape[0], "f4"), aligned(threads * shape[1], "f4")
        matrix = c.Matrix(integers.ctypes.data, scales.ctypes.data, None, inputs, outputs, form)
        addresses = c_void_p(weights.ctypes.data), c_void_p(room.ctypes.data)
        library.calls.t5_pack(byref(matrix), *addresses, c_int64(threads))
        return integers, scales


def _base_and_adapters(layer: Any) -> Tuple[Linear, List[str]]:
    """A layer that one matrix can stand for: it is plain, or has plain LoRA adapters."""
    if is_plain(layer, Linear):
        return layer, []
    _require(type(layer).__module__ == "peft.tuners.lora.layer")
    _require(not (layer.training or layer.lora_variant or any(layer.lora_bias.values())))
    _require(is_plain(layer.base_layer, Linear) and not any(map(has_hooks, layer.modules())))
    active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    return layer.base_layer, [name for name in active if name in layer.lora_A]


def _fingerprint(weight: Tensor) -> Any:
    """torch does not count writes through `.data`, so each row and column gives an entry or so."""
    entries = weight.detach().numpy().reshape(-1)[:: max(min(weight.shape) - 1, 1)]
    version = weight.is_inference() or weight._version
    return weight.data_ptr(), weight.shape, version, hash(entries.tobytes())
