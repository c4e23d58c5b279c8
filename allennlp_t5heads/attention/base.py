"""Multi-head attention whose head size is its own setting."""

from typing import Dict, List, Optional, Tuple

import torch
import torch.nn.functional as F
from allennlp.common import Registrable
from allennlp.modules.transformer.attention_module import AttentionModule, AttentionOutput
from allennlp.modules.transformer.transformer_module import TransformerModule
from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.site import HeadRecord, Site
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.dropout import dropout
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.linear import PLAIN, Linear
from allennlp_t5heads.layers.norms import LayerNorm
from allennlp_t5heads.layers.sinusoids import sinusoids

_CROSS_READERS = {"tokens": ["query"], "source": ["key", "value"]}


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
        # The projections that read each input, so that decoding can fuse them.
        self._self_readers: Dict[str, List[str]] = {}
        for name, reads, size in (
            ("query", self.query_input, self.all_head_size),
            ("key", self.key_input, self.all_head_size),
            ("value", "tokens", all_value_size),
            ("gate", "tokens" if self.gated else None, all_value_size),
        ):
            if reads is not None:
                self.add_module(name, Linear(hidden_size, size, bias, initialize))
                self._self_readers.setdefault(reads, []).append(name)
        if self.gated:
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
        return "positions" in self._self_readers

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
        tokens = self._project(site, tokens=hidden, source=source, positions=position_vectors)
        queries = self._split_heads(tokens["query"], site.queries) if "query" in tokens else None
        keys, values = self._stored("key", tokens, site), self._stored("value", tokens, site)
        assert values is not None

        def compute_weights() -> Tensor:
            return self.weights(queries, keys, site.span, bias)  # type: ignore[arg-type]

        if bias is not None and bias.size(1) > self.num_attention_heads:
            bias = bias[:, self.heads]
        dropping = self.training and self.dropout > 0
        weights = mixed = None
        if not dropping and site.head_mask is None:
            mixed = self.fused_mix(queries, keys, values, site.span, bias)  # type: ignore[arg-type]
        if mixed is None:
            weights = compute_weights()
            used = dropout(weights, self.dropout, dropping and self.drops_weights)
            mixed = (used if site.head_mask is None else used * site.head_mask) @ values
        outputs = site.queries.pack(mixed.transpose(1, 2))  # Shape: [tokens, H, dv]
        outputs = dropout(outputs, self.dropout, dropping and not self.drops_weights)

        probed = None
        if site.probe is not None:
            real_values = tokens["value"].unflatten(1, (self.num_attention_heads, -1))
            get_weights = compute_weights if weights is None else lambda: weights
            record = HeadRecord(
                site, self.layer_index, self.heads, self.softmax, real_values, outputs, get_weights
            )
            probed = site.probe(record)
        joined = outputs.flatten(1)
        if self.gated:
            joined = joined * F.gelu(tokens["gate"])
        return site.products(joined, self.output)[0], probed

    def _project(self, site: Site, **inputs: Optional[Tensor]) -> Dict[str, Tensor]:
        projected: Dict[str, Tensor] = {}
        for reads, names in (_CROSS_READERS if site.is_cross else self._self_readers).items():
            rows = inputs[reads]
            if rows is not None:  # The source is None once its projections are in the cache.
                layers = [getattr(self, name) for name in names]
                projected.update(zip(names, site.products(rows, *layers)))
        if self.gated:
            projected["value"] = self.value_norm(F.gelu(projected["value"]))
        return projected

    def _split_heads(self, tokens: Tensor, layout: Layout) -> Tensor:
        padded = layout.pad(tokens)
        return padded.view(*padded.shape[:2], self.num_attention_heads, -1).transpose(1, 2)

    def _stored(self, name: str, tokens: Dict[str, Tensor], site: Site) -> Optional[Tensor]:
        """All keys or all values [B, H, keys, size]: those just projected, and the cache's."""
        new = self._split_heads(tokens[name], site.keys) if name in tokens else None
        if site.cache is None:
            return new
        entry = (self.layer_index, name)
        if not site.is_cross:
            return None if new is None else site.cache.append(entry, new)
        if new is not None:
            site.cache.tensors[entry] = new.contiguous()
        return site.cache.tensors[entry]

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
        cache = Cache()
        if not cross and past_value_states is not None:
            for name, past in (("key", past_key_states), ("value", past_value_states)):
                if past is not None:
                    cache.append((self.layer_index, name), past)
            cache.columns = past_value_states.size(2)
        first = cache.columns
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
        site = Site(name, queries, keys, span, PLAIN, cache, records.append, head_mask)
        source = keys.pack(attended) if cross else None
        output, _ = self.attend(queries.pack(query_states), site, source, position_bias, vectors)
        stored = {
            name: rows[:, :, : first + attended.size(1)]
            for (_, name), rows in cache.tensors.items()
        }
        return AttentionOutput(
            hidden_states=queries.pad(output),
            key_value_state=(stored.get("key"), stored["value"]) if use_cache else None,
            position_bias=position_bias,
            attention_probs=records[0].weights if output_attentions else None,
        )
