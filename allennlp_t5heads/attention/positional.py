"""Attentions with learned position terms: Shaw's, aPosNet and rPosNet."""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.errors import InputError


class RelativeKeys(nn.Module):
    """A learned key for each offset j − i, clipped to ±`clip_distance`."""

    def __init__(self, clip_distance: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.weight = nn.Parameter(torch.empty(2 * clip_distance + 1, heads * head_size))
        nn.init.xavier_uniform_(self.weight)

    def by_offset(self, queries: Tensor) -> Tensor:
        """Every query times every row: [B, H, queries, offsets]."""
        return queries @ self.weight.view(len(self.weight), self.heads, -1).permute(1, 2, 0)

    def forward(self, queries: Tensor, span: Span) -> Tensor:
        rows = clipped_offsets(span, len(self.weight) // 2)
        return self.by_offset(queries).gather(3, rows.expand(*queries.shape[:3], -1))


def clipped_offsets(span: Span, clip_distance: int) -> Tensor:
    return span.offsets.clamp(-clip_distance, clip_distance) + clip_distance


def look_up(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[h, rows, columns]` for every head h, as [B or 1, H, queries, keys]."""
    entries = rows * table.size(2) + columns
    picked = table.flatten(1).index_select(1, entries.flatten())
    return picked.view(len(table), len(entries), *entries.shape[2:]).transpose(0, 1)


def _checked(clip_distance: int) -> int:
    if clip_distance < 1:
        raise InputError(f"clip_distance is {clip_distance}, but must be at least 1.")
    return clip_distance


@HeadAttention.register("shaw")
class ShawAttention(HeadAttention):
    """Dot products with keys that also hold a vector for the clipped offset."""

    adds_input_positions = False

    def __init__(self, clip_distance: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.relative_keys = RelativeKeys(
            _checked(clip_distance), self.num_attention_heads, self.attention_head_size
        )

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        return queries @ keys.transpose(2, 3) + self.relative_keys(queries, span)


class PosNetAttention(HeadAttention):
    """Energies from positions alone, which a trained model can therefore keep as a table."""

    gated = True
    query_input: Optional[str] = "positions"

    def __init__(self, precomputed: bool = False, **kwargs: Any) -> None:
        if precomputed:
            self.query_input = self.key_input = None
            self.has_position_table = True
        super().__init__(**kwargs)
        self.precomputed = precomputed

    def energy_table(self, position_vectors: Tensor) -> Tensor:
        """The raw energies [H, N, columns] of position vectors [N, D]."""
        raise NotImplementedError

    def _hold_table(self, columns: int) -> None:
        shape = (self.num_attention_heads, self.max_positions, columns)
        self.stored_energies = nn.Parameter(torch.zeros(shape), requires_grad=False)

    def _by_head(self, vectors: Tensor) -> Tensor:
        return vectors.view(len(vectors), self.num_attention_heads, -1).transpose(0, 1)


@HeadAttention.register("aposnet")
class AbsolutePosNet(PosNetAttention):
    """Queries and keys are both projections of sinusoids."""

    key_input: Optional[str] = "positions"

    def __init__(self, precomputed: bool = False, **kwargs: Any) -> None:
        super().__init__(precomputed, **kwargs)
        if precomputed:
            self._hold_table(self.max_positions)

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        if self.precomputed:
            return look_up(self.stored_energies, span.query_positions, span.key_positions)
        return queries @ keys.transpose(2, 3)

    def energy_table(self, position_vectors: Tensor) -> Tensor:
        keys = self._by_head(self.key(position_vectors))
        return self._by_head(self.query(position_vectors)) @ keys.transpose(1, 2)


@HeadAttention.register("rposnet")
class RelativePosNet(PosNetAttention):
    """Queries are projections of learned positions, and keys depend on the clipped offset."""

    key_input = None
    position_vectors = "learned"
    has_position_table = True

    def __init__(self, clip_distance: int = 16, precomputed: bool = False, **kwargs: Any) -> None:
        super().__init__(precomputed, **kwargs)
        self.clip_distance = _checked(clip_distance)
        if precomputed:
            self._hold_table(2 * clip_distance + 1)
        else:
            self.relative_keys = RelativeKeys(
                clip_distance, self.num_attention_heads, self.attention_head_size
            )

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        if self.precomputed:
            offsets = clipped_offsets(span, self.clip_distance)
            return look_up(self.stored_energies, span.query_positions, offsets)
        return self.relative_keys(queries, span)

    def energy_table(self, position_vectors: Tensor) -> Tensor:
        return self.relative_keys.by_offset(self._by_head(self.query(position_vectors)))
