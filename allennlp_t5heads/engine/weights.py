"""Describes a module's layers to the engine, with every shape checked.

Weights are read where the module holds them, so it holds them once, and the engine sees any change.
Only a weight that is needed in another form is copied, and the copy is kept while it is true.
"""

import threading
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

import numpy
import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.dot_product import DotProductAttention, bucket_table
from allennlp_t5heads.engine import library as c
from allennlp_t5heads.layers.integers import ROTATION, IntegerLinear, padded
from allennlp_t5heads.layers.linear import Linear, has_hooks, is_plain
from allennlp_t5heads.layers.norms import LayerNorm, RmsNorm
from allennlp_t5heads.layers.precision import without_autocast
from allennlp_t5heads.modules.block import ACTIVATIONS, Block, FeedForward, Sublayer
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.positions import Positions
from allennlp_t5heads.modules.stack import Stack

_MOST_INPUTS = 1 << 16  # of a matrix, so that its sums of integers fit in 32 bits
_SPARE_INT8_TOKENS = 7


class UnsupportedError(Exception):
    """Only the modules themselves can run this model."""


def _require(condition: Any) -> None:
    if not condition:
        raise UnsupportedError


def _require_own(part: Any, kind: type, *methods: str) -> None:
    """That neither a subclass nor an assignment has replaced these methods."""
    for name in methods:
        _require(getattr(getattr(part, name), "__func__", None) is getattr(kind, name))


class Copies:
    """What one module's searches share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # By layer and purpose: a fingerprint, and a copy.
        self.kept: Dict[Tuple[int, str], Any] = {}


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
        self.library, self.precision = library, precision
        self.width = self.widest = module.geometry.hidden_size
        # The entries that a token takes in an encoder layer's cache, and in the decoder's two.
        self.entries = {"encoder": 0, "own": 0, "cross": 0}
        self.cache_type = numpy.float32 if precision == "float32" else numpy.uint16
        self._arrays: List[numpy.ndarray] = []  # all that the structs point to
        self._rounded: Set[Optional[int]] = set()  # the bits of the blocks' integers, or None
        _require_own(module, EncoderDecoder, "encode", "logits", "scale_output")
        with copies.lock, torch.no_grad(), without_autocast(module.device):
            self._old, self._copies = copies.kept, {}  # type: ignore[var-annotated]
            self.encoder, self.decoder = self._stack(module.encoder), self._stack(module.decoder)
            _require(len(self._rounded) == 1)  # Several matrices read one rounding of their input.
            self._tables = [self._table(stack) for stack in (module.encoder, module.decoder)]
            self.output = self._output(module, vocabulary)
            copies.kept = self._old = self._copies

    def _array(self, tensor: Tensor, *shape: int, dtype: Any = torch.float32) -> numpy.ndarray:
        """The tensor's own memory, which torch can then no longer resize."""
        _require(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == dtype)
        _require(tensor.device.type == "cpu" and tensor.shape == shape and tensor.numel())
        return _as_array(tensor.detach().contiguous())

    def _address(self, array: numpy.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _vector(self, tensor: Optional[Tensor], size: int) -> Optional[int]:
        return None if tensor is None else self._address(self._array(tensor, size))

    def _table(self, stack: Stack) -> numpy.ndarray:
        table: Any = stack.token_embeddings
        _require(is_plain(table, nn.Embedding) and table.max_norm is None)
        dtype = torch.bfloat16 if table.weight.dtype == torch.bfloat16 else torch.float32
        return self._array(table.weight, len(table.weight), self.width, dtype=dtype)

    def embedded(self, stack: int, tokens: List[int]) -> numpy.ndarray:
        """float32 [rows, D], from the encoder's table or the decoder's."""
        table = self._tables[stack]
        if not 0 <= min(tokens) <= max(tokens) < len(table):
            raise IndexError(f"A token id is outside the model's {len(table)} embeddings.")
        rows = table.take(tokens, axis=0)
        if rows.dtype == numpy.int16:  # A bfloat16 is the upper half of a float32.
            return (rows.astype(numpy.int32) << 16).view(numpy.float32)
        if self.precision == "bfloat16":  # as the model will be when it is opened to predict
            return torch.from_numpy(rows).bfloat16().float().numpy()
        return rows

    def _stack(self, stack: Any) -> Any:
        _require(is_plain(stack, Stack) and not stack.training and len(stack.blocks))
        _require(is_plain(stack.positions, Positions))
        layers, bias = (c.Layer * len(stack.blocks))(), None
        for layer, block in zip(layers, stack.blocks):
            _require(type(block) is Block and not has_hooks(block))
            # Gradient checkpointing replaces a block's `forward`, and has no part in decoding.
            wrapper = getattr(block.forward, "func", None)
            if getattr(wrapper, "__name__", None) != "_checkpointed_forward":
                _require_own(block, Block, "forward")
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
        _require_own(sublayer, Sublayer, "enter", "leave")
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
            site != "encoder" and self.precision != "float32",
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
            # Its inputs have the largest outliers, so they are never rounded to bytes.
            self._matrix(layer.wo, self.width, inner, reads_words=True),
            activations.index(layer.activation),
        )

    def _output(self, module: EncoderDecoder, vocabulary: int) -> Any:
        layer, shape = module.lm_head, (module.geometry.vocab_size, self.width)
        whole = self._in_precision(layer, "float32" if self.precision == "int8" else self.precision)
        exact, spare, screen = self._described(whole, *shape), 0, None
        _require(not exact.bias)
        if exact.format == c.FLOAT32:
            bits = 16
            if self.precision == "int8":
                bits, spare = self.library.byte_bits or 8, _SPARE_INT8_TOKENS
            screen = self._copy(
                layer, f"{bits} bits", lambda: _rounded(whole.weight, None, bits, self.library)
            )
        return c.OutputLayer(
            exact if screen is None else self._described(screen, *shape),
            None if screen is None else exact.weights,
            module.output_scale,
            0 if screen is None else screen.scales.numpy().max(),
            min(vocabulary, shape[0]),
            spare,
        )

    def _matrix(self, layer: Any, outputs: int, inputs: int, reads_words: bool = False) -> Any:
        self.widest = max(self.widest, inputs, outputs)
        layer = self._in_precision(layer, self.precision)
        self._rounded.add(getattr(layer, "bits", None))
        return self._described(layer, outputs, inputs, reads_words)

    def _in_precision(self, layer: Any, precision: str) -> Any:
        """The layer as one matrix, with its adapters merged. Only float32 is ever narrowed."""
        base, adapters = _base_and_adapters(layer)
        if isinstance(base, IntegerLinear) or base.weight.dtype != torch.float32:
            precision = "float32"  # which leaves the weight in its own type
        if precision == "float32" and not adapters:
            return base
        return self._copy(layer, precision, lambda: _converted(layer, precision, self.library))

    def _copy(self, layer: Any, purpose: str, make: Callable[[], Any]) -> Any:
        key, adapters = (id(layer), purpose), _base_and_adapters(layer)[1]
        origin = [
            *map(_fingerprint, layer.parameters()),
            *((n, layer.scaling[n]) for n in adapters),
        ]
        if self._old.get(key, [None])[0] != origin:
            self._old.pop(key, None)  # so that two are never in memory at once
            self._old[key] = origin, make()
        self._copies[key] = self._old[key]
        return self._copies[key][1]

    def _described(self, layer: Any, outputs: int, inputs: int, reads_words: bool = False) -> Any:
        _require(inputs <= _MOST_INPUTS)
        bias = self._vector(layer.bias, outputs)
        if not isinstance(layer, IntegerLinear):
            is_narrow = layer.weight.dtype == torch.bfloat16
            dtype, form = (torch.bfloat16, c.BFLOAT16) if is_narrow else (torch.float32, c.FLOAT32)
            weights = self._array(layer.weight, outputs, inputs, dtype=dtype)
            return c.Matrix(self._address(weights), None, bias, inputs, outputs, form)
        _require(layer.shape == (outputs, inputs))
        form = self.library.format_for(layer.bits, reads_words)
        rows, columns = padded(outputs, ROTATION), padded(inputs, ROTATION)
        width, together, _ = panels = self.library.panels[form]
        layer.lay_out(panels)
        shape = rows // width, columns // together, width, together
        weights = self._array(
            layer.integers, *shape, dtype=torch.int16 if form == c.WORDS else torch.int8
        )
        return c.Matrix(
            self._address(weights), self._vector(layer.scales, rows), bias, inputs, outputs, form
        )


def _converted(layer: Any, precision: str, library: c.Library) -> nn.Module:
    """A layer like this one and its adapters together, with its weight in `precision`."""
    base, adapters = _base_and_adapters(layer)
    weight = base.weight
    if adapters:
        weight = sum(map(layer.get_delta_weight, adapters), weight).to(weight.dtype)
    if precision == "int8":
        return _rounded(weight, base.bias, 8, library)
    weight = weight.bfloat16() if precision == "bfloat16" else weight
    other = Linear(weight.size(1), weight.size(0), bias=False, initialize=False)
    other.weight, other.bias = nn.Parameter(weight, requires_grad=False), base.bias
    return other


def _rounded(weight: Tensor, bias: Any, bits: int, library: c.Library) -> IntegerLinear:
    rounded = IntegerLinear.rounding(weight, bits, library.panels[library.format_for(bits)])
    rounded.bias = bias
    return rounded


def _as_array(tensor: Tensor) -> numpy.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _base_and_adapters(layer: Any) -> Tuple[Any, List[str]]:
    """A layer that one matrix can stand for: it is plain, or has plain LoRA adapters."""
    if is_plain(layer, Linear) or is_plain(layer, IntegerLinear):
        return layer, []
    _require(type(layer).__module__ == "peft.tuners.lora.layer")
    _require(not (layer.training or layer.lora_variant or any(layer.lora_bias.values())))
    _require(is_plain(layer.base_layer, Linear) and not any(map(has_hooks, layer.modules())))
    active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    return layer.base_layer, [name for name in active if name in layer.lora_A]


def _fingerprint(weight: Tensor) -> Any:
    """torch does not count writes through `.data`, so each row and column gives an entry or so."""
    entries = _as_array(weight.detach()).reshape(-1)[:: max(min(weight.shape) - 1, 1)]
    version = weight.is_inference() or weight._version
    return weight.data_ptr(), weight.shape, version, hash(entries.tobytes())
