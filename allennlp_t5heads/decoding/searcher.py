"""Searches for many sources at once: batches them, and picks the search and the kernels."""

from itertools import chain
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import torch
from allennlp.nn.beam_search import BeamSearch, DeterministicSampler
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from allennlp_t5heads.decoding.beams import Beams, Hypothesis, NextTokens
from allennlp_t5heads.decoding.int8 import Int8Products
from allennlp_t5heads.decoding.output_layer import OutputLayer
from allennlp_t5heads.decoding.packing import PackedBfloat16Products, PackedProducts
from allennlp_t5heads.decoding.precision import has_int8
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.linear import PLAIN
from allennlp_t5heads.modules.stack import StackOutput
from allennlp_t5heads.modules.stepping import Stepper
from allennlp_t5heads.t5_module import T5HeadsModule

_ENCODER_TOKENS = 1024  # at a time on a CPU, so that the activations stay in its cache
_PARKING_SHARE = 0.4

Finished = Iterator[Tuple[int, Hypothesis]]


def padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tuple[Tensor, Tensor]:
    """Token ids [B, n] and their mask."""
    rows = [torch.tensor(ids, dtype=torch.long) for ids in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
    return ids.clamp(min=0), ids >= 0


class Searcher:
    def __init__(self, module: T5HeadsModule, precision: str = "float32") -> None:
        self.module = module
        is_int8 = precision == "int8" and has_int8(module.lm_head.weight.device)
        self.packed = PackedProducts()
        if is_int8 or precision == "bfloat16":
            self.packed = Int8Products() if is_int8 else PackedBfloat16Products()
        # In float32, a packed copy of the encoder or the vocabulary costs memory and saves little.
        self.bulk_products = self.packed if is_int8 or precision == "bfloat16" else PLAIN
        self.output = OutputLayer(module, self.bulk_products, approximate=is_int8)

    @torch.inference_mode()
    def search(
        self,
        sources: Sequence[Sequence[int]],
        search: BeamSearch,
        batch_size: int,
        scored: bool = True,
        on_finished: Optional[Callable[[], object]] = None,
    ) -> List[Hypothesis]:
        """Each source's best hypothesis, in order. Unless `scored`, scores may be left at 0."""
        self.packed.forget_changed()
        self.output.forget_changed()
        # Longest first: a batch too large for the memory fails at once.
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        empty = [
            (name, Hypothesis([self.module.eos_token_id], 0.0, False))
            for name in order
            if not sources[name]
        ]
        order = order[: len(order) - len(empty)]
        batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        encoded = ((names, self._encode([sources[name] for name in names])) for names in batches)
        if self._is_plain(search):
            needs_scores = scored or search.beam_size > 1
            next_tokens = self.output.scored if needs_scores else self.output.unscored
            finished = self._own_search(encoded, search, batch_size, next_tokens)
        else:
            finished = self._allennlp_search(encoded, search)
        results: Dict[int, Hypothesis] = {}
        for name, hypothesis in chain(empty, finished):
            results[name] = hypothesis
            if on_finished is not None:
                on_finished()
        return [results[name] for name in range(len(sources))]

    def _is_plain(self, search: BeamSearch) -> bool:
        return (
            type(search) is BeamSearch
            and type(search.sampler) is DeterministicSampler
            and not search.constraints
            and search.per_node_beam_size == search.beam_size < self.module.geometry.vocab_size
        )

    def _encode(self, sources: Sequence[Sequence[int]]) -> StackOutput:
        """Encode sources that are sorted longest first."""
        ids, mask = padded(sources, self.module.lm_head.weight.device)
        self.module.encoder.check_length(ids.size(1))
        pieces, start = [], 0
        while start < len(sources):
            length = len(sources[start])
            stop = len(sources) if ids.is_cuda else start + max(1, _ENCODER_TOKENS // length)
            piece = ids[start:stop, :length], mask[start:stop, :length]
            pieces.append(self.module.encode(*piece, products=self.bulk_products).hidden)
            start = stop
        return StackOutput(torch.cat(pieces), Layout(mask))

    def _allennlp_search(
        self, encoded: Iterator[Tuple[List[int], StackOutput]], search: BeamSearch
    ) -> Finished:
        for names, source in encoded:
            tokens, scores = self.module.search(source, search, self.packed)
            for name, best, score in zip(names, tokens[:, 0].tolist(), scores[:, 0].tolist()):
                yield name, Hypothesis.ending_at(self.module.eos_token_id, best, score)

    def _own_search(
        self,
        encoded: Iterator[Tuple[List[int], StackOutput]],
        search: BeamSearch,
        batch_size: int,
        next_tokens: NextTokens,
    ) -> Finished:
        """A step reads every weight however few rows it has, so batches pool their last rows."""
        parked: List[Beams] = []
        few = int(batch_size * _PARKING_SHARE)

        def run(beams: Beams, until: int) -> Finished:
            yield from beams.advance(next_tokens).items()
            while len(beams) > until:
                yield from beams.advance(next_tokens).items()
            if len(beams):
                beams.stepper.release_spare_memory()
                parked.append(beams)

        def pooled() -> Beams:
            first, *others = parked
            parked.clear()
            first.absorb(others)
            return first

        for names, source in encoded:
            if sum(map(len, parked)) + few > batch_size:
                yield from run(pooled(), few)
            stepper = Stepper(self.module.decoder, source, search.beam_size, self.packed)
            yield from run(Beams(stepper, names, self.module.decoder_start_token_id, search), few)
        if parked:
            yield from run(pooled(), 0)
