"""Runs the engine on rows of tokens. It owns every buffer, and checks every index that C uses."""

from array import array
from ctypes import byref
from itertools import accumulate, chain
from typing import Any, Generator, Iterator, List, Optional, Sequence, Tuple

import numpy
import torch

from allennlp_t5heads.engine import library as c
from allennlp_t5heads.engine.rows import Offer, Row
from allennlp_t5heads.engine.weights import Weights
from allennlp_t5heads.layers.integers import ROTATION, padded
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

_CALL_ROWS = 288  # Between calls, Ctrl-C works.
_GROUP_ROWS = 48  # of the encoder's queries in one task
_CALL_LOGITS = 1 << 23
_LINE = 64  # bytes
_STRETCH_ROWS = 512  # A longer source is encoded a call at a time, between other sources' steps.


def aligned(count: int, dtype: Any, allocate: Any = numpy.empty) -> numpy.ndarray:
    """An array that starts on a cache line."""
    size = count * numpy.dtype(dtype).itemsize
    memory = allocate(size + _LINE, numpy.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size].view(dtype)


class SourceCache:
    """One source's keys and values, and the pages of what has been written for it."""

    def __init__(self, length: int, entries: numpy.ndarray) -> None:
        self.length, self.entries, self.address = length, entries, entries.ctypes.data
        self.pages: List[numpy.ndarray] = []
        self.page_addresses = array("Q")


class Engine:
    """The engine as a runner: a model, with the room and the caches of one scheduler."""

    def __init__(self, module: EncoderDecoder, weights: Weights) -> None:
        self.kernels, self._calls = weights.library.kernels, weights.library.calls
        self._weights, self._library = weights, weights.library
        self._positions = module.encoder.positions, module.decoder.positions
        self.cheap_rows = 6 if weights.precision == "int8" else 12
        self._free_pages: List[numpy.ndarray] = []
        stride = padded(weights.widest, ROTATION) + 16
        self._rooms = [aligned(_CALL_ROWS * stride, "f4") for _ in range(c.ROOMS)]
        self._row_scales = aligned(2 * _CALL_ROWS, "f4")
        self._work = c.Work(row_scales=self._row_scales.ctypes.data)
        self._work.room[:] = [room.ctypes.data for room in self._rooms]
        self._vocabulary = weights.output.screen.outputs
        columns = padded(self._vocabulary, self._library.logit_block)
        rows = min(_CALL_ROWS, max(6, _CALL_LOGITS // columns // 6 * 6 + 6))
        self._logits = aligned(rows * columns, "f4").reshape(rows, columns)
        self._blocks = aligned(2 * rows * columns // self._library.logit_block, "f4")
        self._offers = c.Offers(logits=self._logits.ctypes.data, blocks=self._blocks.ctypes.data)

    def encode(self, sources: Sequence[Sequence[int]]) -> Iterator[Optional[List[SourceCache]]]:
        caches: List[SourceCache] = []
        batch: List[Sequence[int]] = []
        for source in sources:
            if batch and sum(map(len, batch)) + len(source) > _CALL_ROWS:
                caches += yield from self._encode(batch)
                batch = []
            batch.append(source)
        caches += yield from self._encode(batch)
        yield caches

    def _encode(self, sources: Sequence[Sequence[int]]) -> Generator[None, None, List[SourceCache]]:
        weights, lengths = self._weights, list(map(len, sources))
        if not all(lengths):
            raise ValueError("A source has no tokens.")
        positions = chain.from_iterable(map(range, lengths))
        hidden = self._embedded(0, list(chain.from_iterable(sources)), positions)
        own = [self._cache(length, weights.entries["encoder"], "f4") for length in lengths]
        cross = [self._cache(n, weights.entries["cross"], weights.cache_type) for n in lengths]
        passes = [
            (call, [weights.encoder.layers[index]], own)
            for index in range(weights.encoder.depth)
            for call in (self._calls.t5_remember, self._calls.t5_encode)
        ]
        passes.append((self._calls.t5_hand_over, [weights.encoder, weights.decoder], cross))
        for call, arguments, stored in passes:
            for top, groups in _stretches(stored):
                call(*map(byref, arguments), self._work_on(hidden[top : top + _CALL_ROWS], groups))
                if len(hidden) > _STRETCH_ROWS:
                    yield None
        return cross

    def _cache(self, length: int, entries: int, dtype: Any) -> SourceCache:
        size = padded(length, self._library.keys) * entries
        return SourceCache(length, aligned(size, dtype, numpy.zeros))

    def _embedded(self, stack: int, tokens: List[int], positions: Any) -> numpy.ndarray:
        hidden, layer = self._weights.embedded(stack, tokens), self._positions[stack]
        if layer.added is not None or layer.input_scale != 1:
            with torch.no_grad():
                hidden[:] = layer(torch.from_numpy(hidden), torch.tensor(list(positions)))[0]
        return hidden

    def _work_on(self, hidden: numpy.ndarray, groups: "array[int]") -> Any:
        work = self._work
        work.hidden, work.rows = hidden.ctypes.data, len(hidden)
        work.threads = torch.get_num_threads()
        work.groups, work.group_count = groups.buffer_info()[0], len(groups) // 6
        return byref(work)

    def release(self, cache: SourceCache) -> None:
        self._free_pages += cache.pages
        cache.pages, cache.page_addresses = [], array("Q")

    def step(self, caches: Sequence[SourceCache], rows: Sequence[Sequence[Row]]) -> List[Offer]:
        owners = [cache for cache, own in zip(caches, rows) for _ in own]
        flat, offers = list(chain.from_iterable(rows)), []
        for top in range(0, len(flat), _CALL_ROWS):
            part = flat[top : top + _CALL_ROWS]
            hidden = self._decode(owners[top : top + _CALL_ROWS], part)
            for first in range(0, len(part), len(self._logits)):
                some = slice(first, first + len(self._logits))
                offers += self._offer(hidden[some], part[some])
        return offers

    def _decode(self, owners: Sequence[SourceCache], rows: Sequence[Row]) -> numpy.ndarray:
        paths = [row.path for row in rows]
        for cache, path in zip(owners, paths):
            self._cover(cache, max(path))  # which refuses an empty path
        groups = array("q")
        for number, cache in enumerate(owners):
            if number and cache is owners[number - 1]:
                groups[-5] += 1
            else:
                pages = cache.page_addresses.buffer_info()[0]
                groups.extend((number, 1, 0, cache.length, cache.address, pages))
        columns = array("I", list(chain.from_iterable(paths)))  # which refuses a negative column
        ends = array("q", accumulate(map(len, paths)))
        hidden = self._embedded(1, [row.token for row in rows], (len(path) - 1 for path in paths))
        self._work.columns, self._work.path_ends = columns.buffer_info()[0], ends.buffer_info()[0]
        self._calls.t5_decode(byref(self._weights.decoder), self._work_on(hidden, groups))
        return hidden

    def _cover(self, cache: SourceCache, column: int) -> None:
        while column >= len(cache.page_addresses) * self._library.page:
            size = self._library.page * self._weights.entries["own"]
            free = self._free_pages
            cache.pages.append(free.pop() if free else aligned(size, self._weights.cache_type))
            cache.page_addresses.append(cache.pages[-1].ctypes.data)

    def _offer(self, hidden: numpy.ndarray, rows: Sequence[Row]) -> List[Offer]:
        weights, asks, tokens = self._weights, array("q"), array("i")
        for row in rows:
            best = 0 if row.given else max(0, min(row.best, weights.output.offered))
            if row.given and not 0 <= min(row.given) <= max(row.given) < self._vocabulary:
                raise IndexError(f"A token id is outside the model's {self._vocabulary} outputs.")
            asks.extend((len(tokens), best, len(row.given), self._mask_address(row.allowed)))
            tokens.extend(row.given or [-1] * (best + weights.output.spare))
        log_probs = array("f", bytes(4 * len(tokens)))
        normalisers = array("f", bytes(4 * len(rows)))
        results = self._offers
        results.asks, results.tokens, results.log_probs, results.normalisers = (
            each.buffer_info()[0] for each in (asks, tokens, log_probs, normalisers)
        )
        work = self._work_on(hidden, array("q"))
        self._calls.t5_offer(byref(weights.decoder), byref(weights.output), work, byref(results))
        offers = []
        for number, row in enumerate(rows):
            first, best, given = asks[4 * number : 4 * number + 3]
            found = [token for token in tokens[first : first + best + given] if token >= 0]
            logits = self._logits[number, : self._vocabulary].copy() if row.whole else None
            values = log_probs[first : first + len(found)].tolist()
            offers.append(Offer(found, values, logits, normalisers[number]))
        return offers

    def _mask_address(self, mask: Optional[numpy.ndarray]) -> int:
        if mask is None:
            return 0
        if not mask.flags.c_contiguous or 8 * mask.nbytes < self._vocabulary:
            raise ValueError(f"A mask must have a bit for each of {self._vocabulary} ids.")
        return mask.ctypes.data


def _stretches(caches: Sequence[SourceCache]) -> Iterator[Tuple[int, "array[int]"]]:
    """The first row and the groups of each call, for one long source or several that fit in one."""
    for top in range(0, max(cache.length for cache in caches), _CALL_ROWS):
        groups, row = array("q"), 0
        for cache in caches:
            bottom = min(top + _CALL_ROWS, cache.length)
            for position in range(top, bottom, _GROUP_ROWS):
                count = min(_GROUP_ROWS, bottom - position)
                groups.extend((row, count, position, cache.length, cache.address, 0))
                row += count
        yield top, groups
