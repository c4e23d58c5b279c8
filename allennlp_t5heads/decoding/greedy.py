"""Greedy search, which checks several guessed tokens in one step.

Outputs often copy their source or themselves, so the guess is what followed the last few tokens
there. A step with few rows spends its time reading weights, so even a weak guess pays. In a full
step only a sure one does, as its rows share one reading of the cache. A row's result does not
depend on its neighbours, so the output is the same with or without guesses.
"""

from collections import defaultdict
from typing import Dict, List, Sequence

from allennlp_t5heads.decoding.jobs import Hypothesis, Job, Search

_PLACES_TRIED = 8
_SURE_MATCH = 6  # tokens
_LONGEST_MATCH = 16


class _Seen:
    """A source and the output so far, as one sequence."""

    def __init__(self, source: Sequence[int]) -> None:
        self._tokens: List[int] = []
        self._places: Dict[int, List[int]] = defaultdict(list)
        for token in source:
            self.append(token)

    def append(self, token: int) -> None:
        self._places[token].append(len(self._tokens))
        self._tokens.append(token)

    def guess(self, spare_rows: int) -> List[int]:
        """The longer the match, the more tokens are worth trying."""
        tokens = self._tokens
        earlier = self._places[tokens[-1]][-1 - _PLACES_TRIED : -1]
        length, place = max(((self._match(place), place) for place in earlier), default=(0, 0))
        count = max(0, min(spare_rows, 2 * length - 1), length // 2 * (length >= _SURE_MATCH))
        # A match that runs into the end is a loop, which may go on.
        return (tokens[place + 1 : place + 1 + count] * count)[:count]

    def _match(self, place: int) -> int:
        length, tokens = 1, self._tokens
        while (
            length < min(_LONGEST_MATCH, place + 1)
            and tokens[place - length] == tokens[-1 - length]
        ):
            length += 1
        return length


def greedy_search(job: Job) -> Search:
    best, seen = Hypothesis(), _Seen(job.source)
    while len(best.tokens) < job.limit and not job.has_ended(best):
        may_guess = job.spare_rows is not None and best.tokens
        guesses = seen.guess(job.spare_rows or 0) if may_guess else []
        del guesses[job.limit - len(best.tokens) - 1 :]
        job.columns.reserve(1 + len(guesses), [best.path])
        written, rows = [best.tokens], [job.row(best.tokens, best.path, 1)]
        for token in guesses:
            if not job.allows(rows[-1], written[-1], token):
                break
            written.append((*written[-1], token))
            rows.append(job.row(written[-1], rows[-1].path, 1))
        offers = yield from job.offers(rows, written, 1)
        for row, offer, guess in zip(rows, offers, [*guesses, None]):
            if not offer.tokens:
                return job.ranked([])
            best = best.then(row, offer, 0)
            seen.append(offer.tokens[0])
            if offer.tokens[0] != guess or job.has_ended(best):
                break
        job.written = best
    return job.ranked([best])
