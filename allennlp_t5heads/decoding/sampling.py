"""Draws tokens. Each sample has random numbers of its own, so its neighbours cannot change it."""

import hashlib
from collections import Counter
from typing import List, Optional, Sequence

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.top_tokens import top

Generators = Sequence[numpy.random.Generator]

_GROUP = 128


class Seeds:
    """Makes each sample's generator. A source that comes again gets other samples."""

    def __init__(self) -> None:
        self._seen: Counter = Counter()

    def generators(
        self, seed: Optional[int], source: Sequence[int], count: int
    ) -> List[numpy.random.Generator]:
        if seed is None:  # Then `torch.manual_seed` and a config's seeds decide.
            key = [int(torch.randint(1 << 62, ()))]
        else:
            digest = hashlib.sha256(numpy.array(source, dtype="<i8").tobytes()).digest()
            name = int.from_bytes(digest[:8], "little")
            key = [seed, name, self._seen[seed, name]]
            self._seen[seed, name] += 1
        return [numpy.random.default_rng([number, *key]) for number in range(count)]


def sample(scores: Tensor, options: SearchOptions, generators: Generators) -> Tensor:
    """A token [rows, 1] for each row of `scores` [rows, vocabulary], logits or their logarithms."""
    if options.temperature not in (None, 1):
        scores = scores / options.temperature
    tokens = None
    if options.top_k is not None and options.top_k < scores.size(1):
        scores, tokens = top(scores, options.top_k)
    probabilities = scores.softmax(1)
    drawn = _draw(probabilities, generators)
    if options.top_p is not None and options.top_p < 1:
        _redraw_outside_nucleus(drawn, probabilities, options.top_p, generators)
    return drawn if tokens is None else tokens.gather(1, drawn)


def _draw(weights: Tensor, generators: Generators) -> Tensor:
    """Draws a group of columns, then one of its columns, each as the winner of a race.

    A column that finishes after an exponential time ÷ its weight wins in proportion to its weight.
    Unlike a point on a running sum, a winner is not moved by rounding in the other columns.
    """
    rows, columns = weights.shape
    if columns % _GROUP:
        weights = F.pad(weights, (0, -columns % _GROUP))
    groups = weights.view(rows, -1, _GROUP)
    count = groups.size(1) + _GROUP
    draws = numpy.stack([random.standard_exponential(count) for random in generators])
    times = torch.from_numpy(draws).to(weights).clamp_(min=1e-30)
    group = (groups.sum(2) / times[:, _GROUP:]).argmax(1, keepdim=True)  # Shape: [rows, 1]
    members = groups.gather(1, group.unsqueeze(2).expand(-1, 1, _GROUP)).squeeze(1)
    return group * _GROUP + (members / times[:, :_GROUP]).argmax(1, keepdim=True)


def _redraw_outside_nucleus(
    drawn: Tensor, probabilities: Tensor, top_p: float, generators: Generators
) -> None:
    """A token is in the nucleus if the likelier ones hold less than `top_p`. This needs no sort."""
    rows = list(range(len(drawn)))
    while True:
        likelier = probabilities.mul_(probabilities > probabilities.gather(1, drawn[rows]))
        outside = (likelier.sum(1) >= top_p).nonzero().squeeze(1)
        if not len(outside):
            return
        # Whatever is no likelier than a token outside is outside too.
        rows, probabilities = [rows[row] for row in outside.tolist()], likelier[outside]
        drawn[rows] = _draw(probabilities, [generators[row] for row in rows])
