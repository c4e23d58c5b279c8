"""Beam search."""

from operator import itemgetter
from typing import Any, List

import numpy

from allennlp_t5heads.decoding.jobs import Hypothesis, Job, Search


def beam_search(job: Job) -> Search:
    """As in AllenNLP, a beam that has ended keeps its place for as long as its total earns it."""
    options, beams = job.options, [Hypothesis()]
    width = options.beam_size
    for step in range(job.limit):
        live = [beam for beam in beams if not job.has_ended(beam)]
        if not live:
            break
        # Fewer offers than beams could not fill them at the first step.
        count = min(width, options.per_node_beam_size or width) if step else width
        rows = job.rows(live, count, whole=options.repetition_penalty != 1)
        offers = yield from job.offers(rows, [beam.tokens for beam in live], count)
        candidates: List[Any] = [(beam.total, beam, None) for beam in beams if job.has_ended(beam)]
        for beam, row, offer in zip(live, rows, offers):
            gains: Any = enumerate(offer.log_probs)
            if row.whole:
                scores = job.gains(beam, row, offer)
                gains = [(token, float(scores[token])) for token in leaders(scores, count).tolist()]
            candidates += [(beam.total + gain, beam, (row, offer, at, gain)) for at, gain in gains]
        candidates.sort(key=itemgetter(0), reverse=True)
        beams = [beam.then(*how) if how else beam for _, beam, how in candidates[:width]]
        if width == 1 and beams:
            job.written = beams[0]
    return job.ranked(beams)


def leaders(scores: numpy.ndarray, count: int) -> numpy.ndarray:
    """The places of the best `count` scores that are finite, best first."""
    count = min(count, len(scores))
    places = numpy.sort(numpy.argpartition(scores, -count)[-count:])
    places = places[numpy.argsort(-scores[places], kind="stable")]
    return places[scores[places] > -numpy.inf]
