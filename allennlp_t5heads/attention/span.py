"""The positions of an attention's queries and keys, and which keys each query may see."""

from functools import cached_property
from typing import Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.layers.layout import Layout


class Span:
    """The positions of some queries and keys. Every tensor broadcasts to [B, H, queries, keys].

    In training the queries are a whole sentence. In decoding they are the newest token of each
    beam, and rows may have reached different positions.
    """

    def __init__(self, query_positions: Tensor, key_positions: Tensor, allowed: Tensor) -> None:
        self.query_positions = query_positions  # [B or 1, 1, queries, 1]
        self.key_positions = key_positions  # [B or 1, 1, 1, keys]
        self.allowed = allowed  # [B, 1, queries or 1, keys]
        self._last_addend: Optional[Tuple[Optional[Tensor], Tensor]] = None

    @classmethod
    def between(cls, queries: Layout, keys: Layout, causal: bool = False) -> "Span":
        allowed = keys.mask[:, None, None, :]
        if causal:
            allowed = allowed & allowed.new_ones(keys.mask.size(1), keys.mask.size(1)).tril()
        return cls(queries.positions.view(1, 1, -1, 1), keys.positions.view(1, 1, 1, -1), allowed)

    @classmethod
    def after(
        cls, past: int, queries: Layout, keys: Layout, mask: Optional[Tensor], causal: bool
    ) -> "Span":
        """New tokens that follow `past` stored ones, under a mask of two to four dimensions."""
        query_positions = (queries.positions + past).view(1, 1, -1, 1)
        key_positions = torch.arange(past + len(keys.positions), device=keys.mask.device)
        allowed = keys.mask.new_ones(len(keys.mask), 1, 1, len(key_positions))
        if mask is not None:
            while mask.dim() < 4:
                mask = mask.unsqueeze(1)
            allowed = allowed & mask.bool()
        if causal:
            allowed = allowed & (key_positions <= query_positions)
        return cls(query_positions, key_positions.view(1, 1, 1, -1), allowed)

    @cached_property
    def offsets(self) -> Tensor:
        """j − i, for query position i and key position j."""
        return self.key_positions - self.query_positions

    def addend(self, bias: Optional[Tensor], dtype: torch.dtype) -> Tensor:
        """What to add to energies: `bias` at allowed keys. A stack's layers share one result."""
        if self._last_addend is None or self._last_addend[0] is not bias:
            kept = self.allowed.new_zeros((), dtype=dtype) if bias is None else bias.to(dtype)
            # Finite, so that a query with no allowed key stays finite too.
            lowest = kept.new_full((), torch.finfo(dtype).min / 2)
            self._last_addend = bias, torch.where(self.allowed, kept, lowest)
        return self._last_addend[1]


def sinusoids(length: int, like: Tensor) -> Tensor:
    """The 2017 paper's vectors [length, D], with the width, type and device of `like`."""
    width = like.size(-1)
    rates = 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.outer(torch.arange(length, dtype=torch.float64), rates)
    # Sines go in the even entries.
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width].to(like)
