"""T5's attention and feed-forward layer for single steps, with joined and packed weights."""

from typing import Optional, Tuple

import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.dot_product import DotProductAttention
from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.decoding.packing import packed
from allennlp_t5heads.modules.block import FeedForward


class PreparedFeedForward(nn.Module):
    def __init__(self, layer: FeedForward, precision: str) -> None:
        super().__init__()
        self.activation, self.gated = layer.activation, layer.gated
        self.widen = packed([layer.wi_0, layer.wi_1] if layer.gated else [layer.wi], precision)
        self.narrow = packed([layer.wo], precision)

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.gated:
            return self.narrow(self.activation(self.widen(hidden)))
        gate, values = self.widen(hidden).chunk(2, dim=1)  # Shapes: [tokens, feed-forward size]
        return self.narrow(self.activation(gate).mul_(values))


class PreparedAttention(nn.Module):
    """Dot-product attention from each live beam's newest token to its sentence's cache."""

    def __init__(self, attention: DotProductAttention, precision: str) -> None:
        super().__init__()
        self.position_bias, self.own_heads_of = attention.position_bias, attention.own_heads_of
        self.heads, self.scale = attention.num_attention_heads, attention.scale
        self.entries = (attention.layer_index, "key"), (attention.layer_index, "value")
        self.source_layers = [attention.key, attention.value]
        self.sizes = [attention.all_head_size] * 2 + [self.heads * attention.value_head_size]
        own_layers = [] if attention.is_cross_attention else self.source_layers
        self.project = packed([attention.query, *own_layers], precision)
        if attention.is_cross_attention and precision != "float32":
            # These run once a batch, so in float32 a packed copy would gain nothing.
            self.source_layers = [packed([layer], precision) for layer in self.source_layers]  # type: ignore[misc]
        self.output = packed([attention.output], precision)

    def attend(
        self,
        hidden: Tensor,
        site: Site,
        source: Optional[Tensor] = None,
        bias: Optional[Tensor] = None,
        position_vectors: Optional[Tensor] = None,
    ) -> Tuple[Tensor, None]:
        """As `HeadAttention.attend`, for `hidden` [live beams, D]."""
        assert site.cache is not None
        beams = hidden.size(0)
        if site.is_cross:
            queries = self.project(hidden)
            new = [] if source is None else [layer(source) for layer in self.source_layers]
        else:
            queries, *new = self.project(hidden).split_with_sizes(self.sizes, 1)
        for entry, rows in zip(self.entries, new):
            site.cache.update(entry, rows.view(rows.size(0), self.heads, -1))
        keys, values = (site.cache.tensors[entry] for entry in self.entries)

        energies = _weighted_rows(keys.transpose(2, 3), queries, site)  # [beams · H, columns]
        weights = torch.add(self._addend(site, bias), energies, alpha=self.scale).softmax(1)
        mixed = _weighted_rows(values, weights, site)  # Shape: [beams · H, dv]
        return self.output(mixed.view(beams, -1)), None

    def _addend(self, site: Site, bias: Optional[Tensor]) -> Tensor:
        """The mask and position bias [live beams · H, columns]."""
        bias = self.own_heads_of(bias)
        known = site.shared.get(self.heads)
        if known is None or known[0] is not bias:
            dtype = site.cache.tensors[self.entries[0]].dtype  # type: ignore[union-attr]
            addend = site.span.addend(bias, dtype).transpose(1, 2)  # [B, beams, H, columns]
            addend = addend.expand(*site.queries.mask.shape, self.heads, -1)
            known = site.shared[self.heads] = bias, site.queries.pack(addend).flatten(0, 1)
        return known[1]


def _weighted_rows(table: Tensor, weights: Tensor, site: Site) -> Tensor:
    """For each live beam and head, its `weights` [n] times its sentence's `table` [B, H, n, size].

    A batched matrix product spends its time starting on each small matrix. `embedding_bag` reads
    the cache three times as fast on a CPU, and leaves out the beams that have ended.
    """
    _, heads, count, size = table.shape
    bags = site.shared.get((heads, count))
    if bags is None:
        sentences = site.queries.places[0].unsqueeze(1)
        own_rows = torch.arange(heads * count, device=table.device)
        rows = torch.add(own_rows, sentences, alpha=heads * count).view(-1)
        starts = torch.arange(0, rows.size(0), count, device=table.device)
        bags = site.shared[heads, count] = rows, starts
    flat_table, flat_weights = table.view(-1, size), weights.reshape(-1)
    return torch.embedding_bag(flat_table, bags[0], bags[1], per_sample_weights=flat_weights)[0]
