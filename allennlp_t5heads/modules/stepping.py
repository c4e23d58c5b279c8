"""The decoder, one token at a time, for several sentences with several beams each."""

from typing import List, Optional, Sequence

import torch
import torch.nn.functional as F
from allennlp.nn.beam_search import StateType
from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.linear import PLAIN, Products
from allennlp_t5heads.modules.stack import Stack, StackOutput


class Stepper:
    """Runs the training layers on each beam's newest token.

    A sentence's beams are the queries of one attention. They share its cross-attention keys, and
    each step stores one column for each of them. `ancestry` marks the columns that a beam descends
    from, so reordering beams changes a mask and never copies the cache.
    """

    def __init__(
        self, decoder: Stack, source: StackOutput, beams: int = 1, products: Products = PLAIN
    ) -> None:
        self.decoder = decoder
        self.beams = beams
        self.products = products
        self.own_cache, self.cross_cache = Cache(), Cache()
        self.source_mask = source.layout.mask
        self.cross_cache.columns = self.source_mask.size(1)
        self._source: Optional[StackOutput] = source  # until its projections are in the cache
        sentences, device = len(self.source_mask), self.source_mask.device
        self.steps = torch.zeros(sentences, dtype=torch.long, device=device)
        self.ancestry = self.source_mask.new_zeros(sentences, beams, 0)
        self._own_column = torch.eye(beams, dtype=torch.bool, device=device)

    def __len__(self) -> int:
        return len(self.steps)

    def step(self, tokens: Tensor, live: Optional[Tensor] = None) -> Tensor:
        """Feed `tokens` [sentences, beams]. Return the hidden states [live beams, D]."""
        layout = Layout(torch.ones_like(tokens) if live is None else live)
        self.ancestry = torch.cat([self.ancestry, self._own_column.expand(len(self), -1, -1)], 2)
        query_positions = self.steps.view(-1, 1, 1, 1).expand(-1, 1, self.beams, 1)
        width = self.ancestry.size(2) // self.beams
        ages = torch.arange(width - 1, -1, -1, device=tokens.device).repeat_interleave(self.beams)
        key_positions = (self.steps.view(-1, 1, 1, 1) - ages).clamp_(min=0)
        own_span = Span(query_positions, key_positions, self.ancestry.unsqueeze(1))
        source_positions = torch.arange(self.source_mask.size(1), device=tokens.device)
        cross_span = Span(query_positions, source_positions, self.source_mask[:, None, None, :])

        source, self._source = self._source, None
        source_layout = layout if source is None else source.layout
        output = self.decoder(
            self.decoder.token_embeddings(layout.pack(tokens)),
            Site("decoder", layout, layout, own_span, self.products, self.own_cache),
            Site("cross", layout, source_layout, cross_span, self.products, self.cross_cache),
            None if source is None else source.hidden,
        )
        self.own_cache.columns += self.beams
        self.steps = self.steps + 1
        return output.hidden

    def follow(self, parents: Tensor) -> None:
        """Let beam b of each sentence continue what beam `parents[:, b]` held."""
        if self.beams > 1:
            self.ancestry = self.ancestry.gather(1, parents.unsqueeze(2).expand_as(self.ancestry))

    def keep(self, staying: Tensor) -> Tensor:
        """Drop the other sentences. Return the old row of each new one, as few rows move."""
        count = int(staying.sum())
        holes = (~staying[:count]).nonzero().squeeze(1)
        movers = staying[count:].nonzero().squeeze(1) + count
        rows = torch.arange(count, device=staying.device).index_copy_(0, holes, movers)
        self.own_cache.shrink(count, holes, movers)
        self.cross_cache.shrink(count, holes, movers)
        self.steps, self.ancestry = self.steps[rows], self.ancestry[rows]
        self.source_mask = self.source_mask[rows]
        return rows

    def release_spare_memory(self) -> None:
        """Let go of dropped sentences' rows, and of columns that only they had filled."""
        used = int(self.steps.max()) * self.beams
        columns = torch.arange(self.own_cache.columns, device=self.steps.device)[-used:]
        self.own_cache.keep_columns(columns.expand(len(self), -1))
        self.ancestry = self.ancestry[:, :, -used:]
        longest = int(self.source_mask.sum(1).max())
        padding_first = self.source_mask.byte().sort(dim=1, stable=True).indices[:, -longest:]
        self.cross_cache.keep_columns(padding_first)
        self.source_mask = self.source_mask.gather(1, padding_first)

    def absorb(self, others: Sequence["Stepper"]) -> None:
        """Take over the sentences of others that have each made a step or more."""
        everyone = [self, *others]
        self.own_cache.absorb([other.own_cache for other in others])
        self.cross_cache.absorb([other.cross_cache for other in others])
        self.steps = torch.cat([stepper.steps for stepper in everyone])
        self.ancestry = join_at_end([stepper.ancestry for stepper in everyone])
        self.source_mask = join_at_end([stepper.source_mask for stepper in everyone])

    def for_allennlp(self, tokens: Tensor, state: StateType) -> Tensor:
        """`step`, for AllenNLP's `BeamSearch`, which reorders `state` as it reorders beams."""
        is_first = "beam" not in state
        if not is_first:
            self.follow(state["beam"].view(len(self), self.beams))
        hidden = self.step(tokens.view(len(self), -1).expand(-1, self.beams))
        beams = torch.arange(self.beams, device=tokens.device).repeat(len(self))
        # It starts with one row a sentence.
        rows = slice(None, None, self.beams if is_first else 1)
        state["beam"] = beams[rows]
        return hidden[rows]


def join_at_end(tensors: List[Tensor]) -> Tensor:
    """Concatenate rows, padding the last dimension in front as `Cache.absorb` does."""
    width = max(tensor.size(-1) for tensor in tensors)
    return torch.cat([F.pad(tensor, (width - tensor.size(-1), 0)) for tensor in tensors])
