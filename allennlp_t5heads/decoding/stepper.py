"""The decoder, one token at a time, for several sentences with several beams each."""

from typing import List, Optional, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.modules.stack import Stack, StackOutput

_ROUND_COLUMNS = 16


class Stepper:
    """Runs a decoder's blocks on each beam's newest token.

    A sentence's beams are the queries of one attention, and share its cache. `ancestry` marks the
    columns that each beam descends from, so reordering beams changes a mask and copies nothing.
    New tokens take the columns that no beam needs any more.
    """

    def __init__(self, decoder: Stack, source: StackOutput, beams: int = 1) -> None:
        self.decoder = decoder
        self.beams = beams
        self.source_mask = source.layout.mask  # Shape: [sentences, source length]
        self._source: Optional[StackOutput] = source  # until its projections are in the cache
        sentences = len(self.source_mask)
        self.own_cache, self.cross_cache = Cache(sentences, 0), Cache(*self.source_mask.shape)
        self.cross_cache.places = source.layout.places
        self.steps = self.source_mask.new_zeros(sentences, dtype=torch.long)
        self.ancestry = self.source_mask.new_zeros(sentences, beams, 0)
        self.key_positions = self.steps.new_zeros(sentences, 0)  # Shape: [sentences, columns]
        self._most_in_use = 0  # columns of any one sentence, or more

    def __len__(self) -> int:
        return len(self.steps)

    def step(self, tokens: Tensor, live: Optional[Layout] = None) -> Tensor:
        """Feed `tokens` [sentences, beams]. Return the hidden states [live beams, D]."""
        if live is None:
            live = Layout(torch.ones_like(tokens), is_full=True)
        columns = self._free_columns()  # Shape: [sentences, beams]
        self.own_cache.places = live.places[0], live.pack(columns)
        self.ancestry.scatter_(2, columns.unsqueeze(2), live.mask.unsqueeze(2))
        positions = self.steps.unsqueeze(1).expand(-1, self.beams)
        self.key_positions.scatter_(1, columns, positions)

        queries = positions[:, None, :, None]
        own_span = Span(queries, self.key_positions[:, None, None], self.ancestry.unsqueeze(1))
        source_positions = torch.arange(self.source_mask.size(1), device=tokens.device)
        cross_span = Span(queries, source_positions, self.source_mask[:, None, None])
        source, self._source = self._source, None
        output = self.decoder(
            self.decoder.token_embeddings(live.pack(tokens)),
            Site("decoder", live, live, own_span, self.own_cache),
            Site("cross", live, live, cross_span, self.cross_cache),
            None if source is None else source.hidden,
        )
        self.steps = self.steps + 1
        return output.hidden

    def _free_columns(self) -> Tensor:
        if self._most_in_use + self.beams > self.own_cache.columns:
            self._most_in_use = int(self.ancestry.any(1).sum(1).max())
            # Room for four steps, so that counting, which waits for the device, stays rare.
            wanted = self._most_in_use * 9 // 8 + 4 * self.beams
            if wanted > self.own_cache.columns:
                self._set_columns(wanted + -wanted % _ROUND_COLUMNS)
        self._most_in_use += self.beams
        return self.ancestry.any(1).byte().sort(dim=1, stable=True).indices[:, : self.beams]

    def _set_columns(self, columns: int, others: Sequence["Stepper"] = ()) -> None:
        self.own_cache.reallocate(columns, [other.own_cache for other in others])
        self.ancestry = joined([each.ancestry for each in (self, *others)], columns)
        self.key_positions = joined([each.key_positions for each in (self, *others)], columns)

    def follow(self, parents: Tensor, live: Optional[Tensor] = None) -> None:
        """Let beam b of each sentence continue what beam `parents[:, b]` held, if it is live."""
        self.ancestry = self.ancestry.gather(1, parents.unsqueeze(2).expand_as(self.ancestry))
        if live is not None:
            self.ancestry &= live.unsqueeze(2)

    def keep(self, staying: Sequence[bool]) -> List[int]:
        """Drop the other sentences. Return the old row of each new one: as few move as can."""
        count = sum(staying)
        holes = [row for row in range(count) if not staying[row]]
        moves = dict(zip(holes, (row for row in range(count, len(self)) if staying[row])))
        rows = [moves.get(row, row) for row in range(count)]
        for cache in (self.own_cache, self.cross_cache):
            cache.shrink(count, list(moves.items()))
        index = self.steps.new_tensor(rows)
        self.steps, self.source_mask = self.steps[index], self.source_mask[index]
        self.ancestry, self.key_positions = self.ancestry[index], self.key_positions[index]
        return rows

    def absorb(self, others: Sequence["Stepper"]) -> None:
        """Take over the sentences of others that have made a step, and free the dropped rows."""
        everyone = [self, *others]
        self._set_columns(max(each.own_cache.columns for each in everyone), others)
        self._most_in_use = max(each._most_in_use for each in everyone)
        self.steps = torch.cat([each.steps for each in everyone])
        length = max(each.cross_cache.columns for each in everyone)
        self.cross_cache.reallocate(length, [other.cross_cache for other in others])
        self.source_mask = joined([each.source_mask for each in everyone], length)


def joined(tensors: Sequence[Tensor], width: int) -> Tensor:
    """The rows of all `tensors`, with zeros after the last dimension up to `width`."""
    return torch.cat([F.pad(tensor, (0, width - tensor.size(-1))) for tensor in tensors])
