"""The likeliest tokens at each place of an output, whatever search wrote it."""

from typing import Dict, Iterator, List, Sequence, Tuple

from allennlp_t5heads.decoding.jobs import Search
from allennlp_t5heads.engine.rows import Row

Likeliest = List[Tuple[int, float]]  # ids and their log-probabilities, under the model alone


class Alternatives:
    """A tree of all the beginnings that a search has run."""

    __slots__ = ("likeliest", "branches")

    def __init__(self) -> None:
        self.likeliest: Likeliest = []
        self.branches: Dict[int, Alternatives] = {}

    def noted_in(self, search: Search, count: int) -> Search:
        """Runs each row a second time, so that the search hears just what it asked for."""
        by_column: Dict[int, Alternatives] = {}
        try:
            rows = next(search)
            while True:
                offers = yield [*rows, *(Row(row.token, row.path, count) for row in rows)]
                for row, offer in zip(rows, offers[len(rows) :]):
                    node = self
                    if len(row.path) > 1:
                        before = by_column[row.path[-2]]
                        node = before.branches.setdefault(row.token, Alternatives())
                    node.likeliest = list(zip(offer.tokens, offer.log_probs))
                    by_column[row.path[-1]] = node
                rows = search.send(offers[: len(rows)])
        except StopIteration as stop:
            return stop.value

    def along(self, tokens: Sequence[int]) -> Iterator[Likeliest]:
        """For each of an output's tokens, the likeliest in its place."""
        node = self
        for token in tokens:
            yield node.likeliest
            node = node.branches.get(token, node)
