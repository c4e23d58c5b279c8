"""Multi-head attention whose head size is its own setting.

Shapes name B sentences, H heads, the model's width D, and a head's key size dk and value size dv.
`tokens` counts a batch's real tokens, without its padding.
"""

from contextlib import nullcontext
from typing import Any, List, Optional, Tuple

import torch
import torch.nn.functional as F
from allennlp.common import Registrable
from allennlp.modules.transformer.attention_module import AttentionModule, AttentionOutput
from allennlp.modules.transformer.transformer_module import TransformerModule
from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.site import HeadRecord, Site
from allennlp_t5heads.attention.span import Span, sinusoids
from allennlp_t5heads.compat.kernels import on_cpu
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.dropout import dropout
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.linear import Linear
from allennlp_t5heads.layers.norms import LayerNorm
from allennlp_t5heads.layers.precision import without_autocast


class HeadAttention(AttentionModule, Registrable):
    """Owns the projections, masking and decoding state. A variant supplies `energies`."""

    default_implementation = "dot_product"

    # What the query and key projections read: "tokens", "positions", or None for no projection.
    query_input: Optional[str] = "tokens"
    key_input: Optional[str] = "tokens"
    softmax = True  # False: the energies are the weights themselves
    gated = False  # values pass through GELU and a norm, and outputs through a gate
    drops_weights = True  # False: dropout acts on the heads' outputs instead
    position_vectors = "sinusoidal"  # or "learned": what "positions" above means
    adds_input_positions = True  # False: a backbone with absolute positions leaves them out
    has_position_table = False  # True: inputs longer than `max_positions` are refused

    def __init__(
        self,
        hidden_size: int = 512,
        attention_head_size: int = 64,
        num_attention_heads: int = 8,
        value_head_size: Optional[int] = None,
        dropout: float = 0.0,
        bias: bool = True,
        is_decoder: bool = False,
        is_cross_attention: bool = False,
        max_positions: int = 128,
        layer_index: int = 0,
        initialize: bool = True,
        heads: Optional[List[int]] = None,
    ) -> None:
        # Not the parent's constructor: that is where the divisibility check sits.
        TransformerModule.__init__(self)
        self.hidden_size = hidden_size
        # After pruning, `heads` says which of the original heads these are.
        self.heads = list(range(num_attention_heads)) if heads is None else heads
        self.num_original_heads = num_attention_heads
        self.num_attention_heads = num_attention_heads = len(self.heads)
        self.attention_head_size = attention_head_size
        self.value_head_size = attention_head_size if value_head_size is None else value_head_size
        for key in ("hidden_size", "num_attention_heads", "attention_head_size", "value_head_size"):
            if getattr(self, key) < 1:
                raise InputError(f"{key} is {getattr(self, key)}, but must be positive.")
        self.all_head_size = num_attention_heads * attention_head_size
        self.scale = attention_head_size**-0.5
        self.dropout = dropout
        self.is_decoder = is_decoder
        self.is_cross_attention = is_cross_attention
        self.max_positions = max_positions
        self.layer_index = layer_index

        all_value_size = num_attention_heads * self.value_head_size
        if self.query_input is not None:
            self.query = Linear(hidden_size, self.all_head_size, bias, initialize)
        if self.key_input is not None:
            self.key = Linear(hidden_size, self.all_head_size, bias, initialize)
        self.value = Linear(hidden_size, all_value_size, bias, initialize)
        if self.gated:
            self.gate = Linear(hidden_size, all_value_size, bias, initialize)
            self.value_norm = LayerNorm(all_value_size)
        self.output = Linear(all_value_size, hidden_size, bias, initialize)

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        """Unscaled, unmasked scores that broadcast to [B, H, queries, keys].

        `queries` is [B, H, queries, dk] and `keys` is [B, H, keys, dk], or None without that
        projection. Take positions from `span`, never from the shapes, and decoding works too.
        """
        raise NotImplementedError

    def position_bias(self, span: Span) -> Optional[Tensor]:
        """An addition to the energies, which later layers without their own also use."""
        return None

    @property
    def reads_positions(self) -> bool:
        return "positions" in (self.query_input, self.key_input)

    def weights(self, queries: Tensor, keys: Tensor, span: Span, bias: Optional[Tensor]) -> Tensor:
        """The mixing weights [B, H, queries, keys], exactly 0 at keys that are not allowed."""
        energies = self.energies(queries, keys, span)
        if self.softmax:
            addend = span.addend(bias, energies.dtype)
            weights = torch.add(addend, energies, alpha=self.scale).softmax(-1)
        else:
            weights = energies * span.allowed
        return weights.expand(-1, self.num_attention_heads, span.query_positions.size(2), -1)

    def fused_mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, span: Span, bias: Optional[Tensor]
    ) -> Optional[Tensor]:
        """`weights @ values` by a kernel that never stores the weights, if there is one."""
        return None

    def attend(
        self,
        hidden: Tensor,
        site: Site,
        source: Optional[Tensor] = None,
        bias: Optional[Tensor] = None,
        position_vectors: Optional[Tensor] = None,
    ) -> Tuple[Tensor, Optional[Tensor]]:
        """Map real tokens [tokens, D] to [tokens, D]. Also return what the probe returned."""
        # Shapes: [tokens, H, size]
        projected = self._project(hidden, site, source, position_vectors)
        new_queries, new_keys, new_values = projected
        if self.gated and new_values is not None:
            new_values = self.value_norm(F.gelu(new_values.flatten(1))).view_as(new_values)
        # Shapes: [B, H, queries or keys, size]
        queries = None if new_queries is None else site.queries.pad(new_queries).transpose(1, 2)
        keys = self._with_stored("key", new_keys, site)
        values = self._with_stored("value", new_values, site)
        assert values is not None
        bias = self.own_heads_of(bias)

        def weigh(these: Any = queries) -> Tensor:
            if these is queries and weights is not None:
                return weights
            return self.weights(these, keys, site.span, bias)  # type: ignore[arg-type]

        weights: Optional[Tensor] = None
        mixed = None
        with without_autocast(hidden.device) if on_cpu(hidden) else nullcontext():
            if site.head_mask is None:
                mixed = self.fused_mix(queries, keys, values, site.span, bias)  # type: ignore[arg-type]
            if mixed is None:
                weights = weigh()
                used = dropout(weights, self.dropout, self.training and self.drops_weights)
                mixed = (used if site.head_mask is None else used * site.head_mask) @ values
        outputs = site.queries.pack(mixed.transpose(1, 2))  # Shape: [tokens, H, dv]
        outputs = dropout(outputs, self.dropout, self.training and not self.drops_weights)

        joined = outputs.flatten(1)  # Shape: [tokens, H · dv]
        if self.gated:
            joined = joined * F.gelu(self.gate(hidden))
        probed = None
        if site.probe is not None:
            assert new_values is not None
            about = site.name, self.layer_index, self.heads, self.softmax, site.queries, site.keys
            probed = site.probe(HeadRecord(*about, projected, new_values, outputs, joined, weigh))
        return self.output(joined), probed

    def own_heads_of(self, bias: Optional[Tensor]) -> Optional[Tensor]:
        """A position bias covers the heads that pruning took too, as other layers may have them."""
        if bias is None or bias.size(1) <= self.num_attention_heads:
            return bias
        return bias[:, self.heads]

    def _project(
        self, hidden: Tensor, site: Site, source: Optional[Tensor], positions: Optional[Tensor]
    ) -> Tuple[Optional[Tensor], ...]:
        """Queries, keys and values. Each is None if this variant has none, or the cache has all."""

        def project(layer: Linear, rows: Optional[Tensor]) -> Tensor:
            # A CPU attends in float32: autocast would compile a kernel for each sentence length.
            return layer(rows).to(hidden.dtype) if on_cpu(hidden) else layer(rows)

        attended = source if site.is_cross else hidden
        queries = keys = values = None
        if self.query_input is not None:
            queries = project(self.query, hidden if self.query_input == "tokens" else positions)
        if attended is not None:
            if self.key_input is not None:
                keys = project(self.key, attended if self.key_input == "tokens" else positions)
            values = project(self.value, attended)
        by_head = (self.num_attention_heads, -1)
        return tuple(x if x is None else x.unflatten(1, by_head) for x in (queries, keys, values))

    def _with_stored(self, name: str, new: Optional[Tensor], site: Site) -> Optional[Tensor]:
        """All keys or all values: those just projected, and those that the cache holds."""
        if site.cache is not None:
            return site.cache.update((self.layer_index, name), new)
        return None if new is None else site.keys.pad(new).transpose(1, 2)

    def forward(  # type: ignore[override]
        self,
        query_states: Tensor,
        past_key_states: Optional[Tensor] = None,
        past_value_states: Optional[Tensor] = None,
        attention_mask: Optional[Tensor] = None,
        source_states: Optional[Tensor] = None,
        source_attention_mask: Optional[Tensor] = None,
        head_mask: Optional[Tensor] = None,
        position_bias: Optional[Tensor] = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        query_length: Optional[int] = None,
    ) -> AttentionOutput:
        """`AttentionModule`'s interface, on padded batches, for use outside our stacks."""
        cross = source_states is not None
        attended = query_states if source_states is None else source_states
        queries, keys = (Layout(s.new_ones(s.shape[:2])) for s in (query_states, attended))
        first = 0 if cross or past_value_states is None else past_value_states.size(2)
        cache, size = Cache(), (len(attended), first + attended.size(1))
        if first:
            cache.expect(*size, Layout(attended.new_ones(len(attended), first)).places)
            for name, past in (("key", past_key_states), ("value", past_value_states)):
                if past is not None:
                    cache.update((self.layer_index, name), past.transpose(1, 2).flatten(0, 1))
        cache.expect(*size, (keys.places[0], keys.places[1] + first))
        if cross and source_attention_mask is not None:
            attention_mask = source_attention_mask
        span = Span.after(first, queries, keys, attention_mask, self.is_decoder and not cross)
        if position_bias is None:
            position_bias = self.position_bias(span)
        vectors = None
        if self.reads_positions:
            vectors = sinusoids(first + query_states.size(1), query_states)[first:]
            vectors = vectors.repeat(len(query_states), 1)

        records: List[HeadRecord] = []
        name = "cross" if cross else "decoder" if self.is_decoder else "encoder"
        site = Site(name, queries, keys, span, cache, records.append, head_mask)
        source = keys.pack(attended) if cross else None
        output, _ = self.attend(queries.pack(query_states), site, source, position_bias, vectors)
        stored = tuple(cache.update((self.layer_index, name), None) for name in ("key", "value"))
        return AttentionOutput(
            hidden_states=queries.pad(output),
            key_value_state=stored if use_cache else None,
            position_bias=position_bias,
            attention_probs=records[0].weights if output_attentions else None,
        )
