"""What a search asks of a model, and what it hears back. Both runners speak this."""

from typing import Any, Iterable, Iterator, List, NamedTuple, Optional, Protocol, Sequence, Tuple

import numpy

# The cache column of each token of an output so far, from the start token on. Beams share their
# past by naming the same columns, so reordering them copies no cache.
Path = Tuple[int, ...]

_SPARE_COLUMNS = 8  # so that unused columns are not looked for at every step


class Row(NamedTuple):
    """One token for the decoder. It may follow a token that runs in the same step."""

    token: int
    path: Path  # ends with this token's own column
    best: int = 0  # asks for this many likeliest tokens
    allowed: Optional[numpy.ndarray] = None  # among these: a bit for each id, lowest first
    given: Sequence[int] = ()  # or asks for these tokens
    whole: bool = False  # also asks for every logit


def is_set(mask: numpy.ndarray, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


class Offer(NamedTuple):
    """What may follow a row. Without finite scores, or allowed tokens, its lists are short."""

    tokens: List[int]  # the best first, or else the given ones
    log_probs: List[float]
    logits: Optional[numpy.ndarray]  # [vocabulary]
    normaliser: float  # a logit less this is a log-probability


class Runner(Protocol):
    """A model with the caches of some sources. Only one thread may use it at a time."""

    kernels: str
    cheap_rows: int  # a step with up to so many costs about as much as a step with one

    def encode(self, sources: Sequence[Sequence[int]]) -> Iterator[Optional[List[Any]]]:
        """Yield None after each stretch of a long job, and last a cache for each source."""

    def step(self, caches: Sequence[Any], rows: Sequence[Sequence[Row]]) -> List[Offer]:
        """Run each cache's rows, and give an offer for each row in turn."""

    def release(self, cache: Any) -> None: ...


class Columns:
    """Hands out the columns of one source's cache, and takes back those that no path names."""

    def __init__(self) -> None:
        self._count = 0
        self._free: List[int] = []

    def reserve(self, count: int, alive: Iterable[Path]) -> None:
        if len(self._free) < count:
            unused = set(range(self._count)).difference(*alive)
            added = range(self._count, self._count + count + _SPARE_COLUMNS - len(unused))
            self._count += len(added)
            self._free = sorted([*unused, *added], reverse=True)

    def extend(self, path: Path) -> Path:
        """`path` and one of the reserved columns."""
        return (*path, self._free.pop())
