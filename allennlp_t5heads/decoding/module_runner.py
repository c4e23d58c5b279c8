"""Decoding by calling the modules as they are: for GPUs, hooks and any kind of attention."""

from contextlib import contextmanager
from itertools import chain
from typing import Any, Iterator, List, Optional, Sequence, Tuple

import numpy
import torch
from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.compat.kernels import on_cpu
from allennlp_t5heads.engine.rows import Offer, Row
from allennlp_t5heads.layers.batches import IdLists, Tokens
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.precision import multiplying_in, without_autocast
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

_ENCODER_TOKENS = 1024  # at a time on a CPU, so that the activations stay in its cache
_CHUNK_LOGITS = 1 << 23


class _Source:
    def __init__(self, hidden: Tensor) -> None:
        self.length = len(hidden)
        self.hidden: Optional[Tensor] = hidden  # until its projections are in the cache


class ModuleRunner:
    """A source's rows are the queries of one attention, so they share its keys and values."""

    kernels = "torch"
    cheap_rows = 1  # Other rows would change how each is rounded, and a hook would see them.

    def __init__(self, module: EncoderDecoder, precision: str, vocabulary: int) -> None:
        self.module, self.precision, self.vocabulary = module, precision, vocabulary
        self.device = module.device
        self._held = module.held_precision
        dtype = torch.bfloat16 if "bfloat16" == precision or self._held == "int8" else None
        self._own, self._cross = Cache(dtype), Cache(dtype)
        self._sources: List[_Source] = []  # in the order of the caches' sentences

    @contextmanager
    def _running(self) -> Iterator[None]:
        """In the model's own precision, whatever autocast the caller is under."""
        with torch.inference_mode(), without_autocast(self.device):
            with multiplying_in(self.precision, self.device, self._held):
                yield

    def encode(self, sources: IdLists) -> Iterator[List[Any]]:
        ids, mask = Tokens.padded(sources, self.device)
        count = max(1, _ENCODER_TOKENS // ids.size(1)) if on_cpu(ids) else len(ids)
        with self._running():
            pieces = [
                self.module.encode(*each) for each in zip(ids.split(count), mask.split(count))
            ]
            hidden = torch.cat([piece.hidden for piece in pieces]).split(list(map(len, sources)))
        self._sources += map(_Source, hidden)
        yield self._sources[-len(sources) :]

    def release(self, cache: _Source) -> None:
        hole, last = self._sources.index(cache), self._sources.pop()
        if last is not cache:
            self._sources[hole] = last
            if last.hidden is None:
                with self._running():
                    self._own.move(len(self._sources), hole)
                    self._cross.move(len(self._sources), hole)

    def step(self, caches: Sequence[_Source], rows: Sequence[Sequence[Row]]) -> List[Offer]:
        flat = list(chain.from_iterable(rows))
        with self._running():
            hidden = self.hidden_states(caches, rows)
            size = max(1, _CHUNK_LOGITS // self.module.geometry.vocab_size)
            chunks = [slice(start, start + size) for start in range(0, len(flat), size)]
            return [offer for part in chunks for offer in self._offers(hidden[part], flat[part])]

    def hidden_states(self, caches: Sequence[_Source], rows: Sequence[Sequence[Row]]) -> Tensor:
        """The decoder's output [rows, D]."""
        sentences = {source: number for number, source in enumerate(self._sources)}
        placed = [
            (sentences[cache], query, row)
            for cache, own in zip(caches, rows)
            for query, row in enumerate(own)
        ]
        order = sorted(range(len(placed)), key=lambda index: placed[index][:2])
        placed = [placed[index] for index in order]  # as a layout packs them
        own_site, queries = self._own_site(placed)
        cross_site, source = self._cross_site(own_site.queries, queries)
        tokens = self._tensor([row.token for _, _, row in placed])
        decoder = self.module.decoder
        hidden = decoder(decoder.token_embeddings(tokens), own_site, cross_site, source).hidden
        return hidden[self._tensor(numpy.argsort(order))]

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device)

    def _own_site(self, placed: Sequence[Tuple[int, int, Row]]) -> Tuple[Site, Tensor]:
        shape = len(self._sources), 1 + max(query for _, query, _ in placed)
        columns = 1 + max(max(row.path) for _, _, row in placed)
        depths = numpy.full(shape, -1)
        ancestry = numpy.zeros((*shape, columns), bool)
        key_positions = numpy.zeros((shape[0], columns), numpy.int64)
        for sentence, query, row in placed:
            path = list(row.path)
            depths[sentence, query], ancestry[sentence, query, path] = len(path) - 1, True
            key_positions[sentence, path] = range(len(path))
        places = [(sentence, row.path[-1]) for sentence, _, row in placed]
        self._own.expect(shape[0], columns, self._tensor(places).unbind(1))
        layout = Layout(torch.from_numpy(depths >= 0), self.device)
        queries = self._tensor(depths.clip(0))[:, None, :, None]
        keys, allowed = self._tensor(key_positions)[:, None, None], self._tensor(ancestry)
        span = Span(queries, keys, allowed.unsqueeze(1))
        return Site("decoder", layout, layout, span, self._own), queries

    def _cross_site(self, layout: Layout, queries: Tensor) -> Tuple[Site, Optional[Tensor]]:
        """The site, and the encoder's output for the sources that are new to its cache."""
        lengths = numpy.array([source.length for source in self._sources])
        mask = numpy.arange(lengths.max()) < lengths[:, None]
        is_new = numpy.array([source.hidden is not None for source in self._sources])
        places = map(self._tensor, (mask & is_new[:, None]).nonzero())
        self._cross.expect(len(mask), mask.shape[1], tuple(places))
        new = [source.hidden for source in self._sources if source.hidden is not None]
        for source in self._sources:
            source.hidden = None
        positions = torch.arange(mask.shape[1], device=self.device)
        span = Span(queries, positions, self._tensor(mask)[:, None, None])
        return Site("cross", layout, layout, span, self._cross), torch.cat(new) if new else None

    def _offers(self, hidden: Tensor, rows: Sequence[Row]) -> List[Offer]:
        logits = self.module.logits(hidden)  # Shape: [rows, vocabulary]
        normalisers = logits.logsumexp(1, keepdim=True)
        count = min(max(row.best for row in rows), self.vocabulary)
        best, tokens = self._allowed_only(logits[:, : self.vocabulary], rows).topk(count)
        width = max(len(row.given) for row in rows)
        given = [[*row.given, *[0] * (width - len(row.given))] for row in rows]
        picked = logits.gather(1, self._tensor(numpy.array(given, numpy.int64)))
        log_probs = (torch.cat([best, picked], dim=1) - normalisers).clamp(max=0)
        # One read, as each makes the host wait for a device.
        table = torch.cat([normalisers, tokens, log_probs], dim=1).tolist()
        wanted = [number for number, row in enumerate(rows) if row.whole]
        whole = iter(logits[wanted].float().cpu().numpy() if wanted else ())
        offers = []
        for row, (normaliser, *values) in zip(rows, table):
            if row.given:
                ids, own = list(row.given), values[2 * count :][: len(row.given)]
            else:
                own = [
                    value for value in values[count : 2 * count][: row.best] if value > -numpy.inf
                ]
                ids = list(map(int, values[: len(own)]))
            offers.append(Offer(ids, own, next(whole) if row.whole else None, normaliser))
        return offers

    def _allowed_only(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        masks = [row.allowed for row in rows if row.allowed is not None]
        if not masks:
            return logits
        anything = numpy.full_like(masks[0], 255)
        packed = numpy.stack([anything if row.allowed is None else row.allowed for row in rows])
        bits = self._tensor(packed).unsqueeze(2) & self._tensor(1 << numpy.arange(8, dtype="u1"))
        return logits.masked_fill(bits.flatten(1)[:, : logits.size(1)] == 0, -torch.inf)
