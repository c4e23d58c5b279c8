"""Several parts as one stream, and that stream's share for each process."""

import heapq
from itertools import islice
from typing import Callable, Iterable, Iterator, List, Sequence, Tuple

from allennlp_t5heads.data.pairs import Pair

PartReader = Callable[[], Iterator[Pair]]  # each call reads a part from its start


def draws(sizes: Sequence[int], temperature: float) -> List[int]:
    """Pairs from each part, in proportion to size^(1/T). The largest part is read exactly once."""
    largest = max(sizes)
    return [size and round(largest * (size / largest) ** (1 / temperature)) for size in sizes]


def mixed(parts: Sequence[PartReader], sizes: Sequence[int], temperature: float) -> Iterator[Pair]:
    """The parts spread evenly among each other. Nothing is random, so all processes agree."""

    def timed(read: PartReader, size: int, count: int) -> Iterator[Tuple]:
        for index, pair in enumerate(_repeated(read, size, count)):
            yield (index + 0.5) / count, pair

    streams = map(timed, parts, sizes, draws(sizes, temperature))
    return (pair for _, pair in heapq.merge(*streams, key=lambda item: item[0]))


def share(
    pairs: Iterable[Pair], rank: int, ranks: int, worker: int, workers: int
) -> Iterator[Pair]:
    """Ranks take turns first, so that a given worker has as many pairs on each rank."""
    return islice(_padded(pairs, ranks), worker * ranks + rank, None, workers * ranks)


def _repeated(read: PartReader, size: int, count: int) -> Iterator[Pair]:
    passes, rest = divmod(count, size or 1)
    for _ in range(passes):
        yield from read()
    # The last pass takes rows from all over the part, whose file may be sorted.
    for index, pair in enumerate(read() if rest else ()):
        if (index + 1) * rest // size > index * rest // size:
            yield pair


def _padded(pairs: Iterable[Pair], multiple: int) -> Iterator[Pair]:
    """Repeat the last pair as a filler: ranks drop their batches once one of them runs out."""
    count = 0
    for pair in pairs:
        count += 1
        yield pair
    for _ in range(-count % multiple):
        yield pair._replace(filler=True)
