"""Draws tokens. Each sample has random numbers of its own, so its neighbours cannot change it."""

import hashlib
from collections import Counter
from typing import List, Optional, Sequence

import numpy
import torch
from numpy.random import Generator

from allennlp_t5heads.decoding.beams import leaders
from allennlp_t5heads.decoding.jobs import Hypothesis, Job, Search
from allennlp_t5heads.decoding.options import SearchOptions

_GROUP = 128
_FEW = 256  # a runner finds this many likeliest tokens more quickly than it hands over a whole row


class Seeds:
    """Makes each sample's generator. A source that comes again gets other samples."""

    def __init__(self) -> None:
        self._seen: Counter = Counter()

    def generators(self, seed: Optional[int], source: Sequence[int], count: int) -> List[Generator]:
        if seed is None:  # Then `torch.manual_seed` and a config's seeds decide.
            key = [int(torch.randint(1 << 62, ()))]
        else:
            digest = hashlib.sha256(numpy.array(source, dtype="<i8").tobytes()).digest()
            name = int.from_bytes(digest[:8], "little")
            key = [seed, name, self._seen[seed, name]]
            self._seen[seed, name] += 1
        return [numpy.random.default_rng([number, *key]) for number in range(count)]


def sampling(job: Job, generators: Sequence[Generator]) -> Search:
    """A sample for each generator, `batch_size` at a time."""
    options, found = job.options, []
    whole = options.repetition_penalty != 1 or (options.top_k or _FEW + 1) > _FEW
    waiting = [(Hypothesis(), random) for random in generators]
    while waiting:
        running, waiting = waiting[: options.batch_size], waiting[options.batch_size :]
        rows = job.rows([each for each, _ in running], options.top_k or 0, whole)
        offers = yield rows
        going_on = []
        for (each, random), row, offer in zip(running, rows, offers):
            if not offer.tokens:
                return job.ranked([])
            gains = job.gains(each, row, offer)
            place = draw(gains, options, random)
            job.written = each = each.then(row, offer, place, float(gains[place]))
            if job.has_ended(each) or len(each.tokens) == job.limit:
                found.append(each)
            else:
                going_on.append((each, random))
        waiting = going_on + waiting
    return job.ranked(found)


def draw(scores: numpy.ndarray, options: SearchOptions, random: Generator) -> int:
    """A place in `scores`, which are logits or log-probabilities."""
    places = None
    if options.top_k is not None and options.top_k < len(scores):
        places = leaders(scores, options.top_k)
        scores = scores[places]
    weights = numpy.zeros(len(scores) + -len(scores) % _GROUP, numpy.float32)
    temperature = min(max(options.temperature or 1, 1e-30), 1e30)  # within float32
    numpy.exp((scores - scores.max()) / temperature, out=weights[: len(scores)])
    drawn = _race(weights, random)
    if options.top_p is not None and options.top_p < 1:
        # A token is in the nucleus if the likelier ones hold less than top_p. This needs no sort.
        nucleus = options.top_p * float(weights.sum())
        while True:
            weights *= weights > weights[drawn]  # What is no likelier is outside, if this one is.
            if not float(weights.sum()) >= nucleus:  # NaN ends it too.
                break
            drawn = _race(weights, random)
    return drawn if places is None else int(places[drawn])


def _race(weights: numpy.ndarray, random: Generator) -> int:
    """Draws a group of columns, then one of its columns, each as the winner of a race.

    A column that finishes after an exponential time ÷ its weight wins in proportion to its weight.
    Unlike a point on a running sum, a winner is not moved by rounding in the other columns.
    """
    groups = weights.reshape(-1, _GROUP)
    times = numpy.maximum(random.standard_exponential(len(groups) + _GROUP), 1e-30)
    group = int((groups.sum(1) / times[_GROUP:]).argmax())
    return group * _GROUP + int((groups[group] / times[:_GROUP]).argmax())
