"""Runs a user's own AllenNLP constraints, sampler or search, on one sentence at a time."""

import copy
from typing import Any, List, Tuple

import numpy
import torch
from allennlp.nn.beam_search import BeamSearch, Sampler, StateType
from torch import Tensor

from allennlp_t5heads.decoding.jobs import Hypothesis, Job, Output, Search
from allennlp_t5heads.decoding.options import ALLENNLPS
from allennlp_t5heads.engine.rows import Row, Runner

_LOWEST = torch.finfo(torch.float32).min
_IMPOSSIBLE = -1e30  # AllenNLP's constraints mark a token with the lowest float, and ours with −∞


def search_with_parts(job: Job) -> Search:
    """Beam search as AllenNLP's parts expect it: ended beams keep their rows, in their order."""
    options, beams = job.options, [Hypothesis()]
    sampler = options.sampler or BeamSearch(job.end).sampler
    states = [constraint.init_state(1) for constraint in options.constraints]
    sampler_state: Any = None
    for step in range(job.limit):
        live = [n for n, beam in enumerate(beams) if _is_possible(beam) and not job.has_ended(beam)]
        if not live:
            break
        rows = job.rows([beams[n] for n in live], 0, whole=True)
        ran = dict(zip(live, zip(rows, (yield rows))))
        scores = numpy.zeros((len(beams), job.rules.size), numpy.float32)
        for n, (_, offer) in ran.items():
            scores[n] = job.penalised(beams[n], offer)
        for constraint, state in zip(options.constraints, states):
            scores = constraint.apply(state, torch.from_numpy(scores).unsqueeze(0))[0].numpy()
        for n in range(len(beams)):
            if n in ran:
                job.rules.masked(scores[n], ran[n][0].allowed)
            else:
                scores[n], scores[n, job.end] = _LOWEST, 0
        clamped = torch.from_numpy(scores).clamp(min=_LOWEST)  # Shape: [beams, vocabulary]
        if step:
            count = options.per_node_beam_size or options.beam_size
            gains, tokens, sampler_state = sampler.sample_nodes(clamped, count, sampler_state)
            totals = (gains + torch.tensor([[beam.total] for beam in beams])).view(1, -1)
            _, picks, sampler_state = sampler.sample_beams(totals, options.beam_size, sampler_state)
            parents = [pick // count for pick in picks[0].tolist()]
            gains, tokens = gains.view(-1)[picks], tokens.reshape(-1)[picks]
        else:
            # The inherited `sample_beams` takes the likeliest tokens, which is not sampling.
            inherits = type(sampler).sample_beams is Sampler.sample_beams
            draw = sampler.sample_nodes if inherits else sampler.sample_beams
            sampler_state = sampler.init_state(clamped, 1, job.rules.size)
            gains, tokens, sampler_state = draw(clamped, options.beam_size, sampler_state)
            parents = [0] * options.beam_size
        beams = [
            beams[parent].then(*ran[parent], token, gain)
            if parent in ran
            else beams[parent]._replace(total=beams[parent].total + gain)
            for parent, token, gain in zip(parents, tokens[0].tolist(), gains[0].tolist())
        ]
        pointers = torch.tensor([parents]) if step else None
        states = [
            constraint.update_state(state, tokens, pointers)
            for constraint, state in zip(options.constraints, states)
        ]
        if len(beams) == 1:
            job.written = beams[0]
    return job.ranked(list(filter(_is_possible, beams)))


def _is_possible(beam: Hypothesis) -> bool:
    return beam.total > _IMPOSSIBLE


def own_search(job: Job, runner: Runner) -> Search:
    """A subclass of `BeamSearch` has a loop of its own, so it runs its rows itself."""
    options = job.options
    search: Any = copy.copy(options.own_search)
    vars(search).update({name: getattr(options, name) for name in ALLENNLPS})
    vars(search).update(per_node_beam_size=options.per_node_beam_size or options.beam_size)
    paths: List[Any] = [()]

    def step(tokens: Tensor, state: StateType) -> Tuple[Tensor, StateType]:
        # The search reorders `state` as it reorders beams.
        pasts = [paths[row] for row in state["row"].tolist()]
        job.columns.reserve(len(pasts), pasts)
        paths[:] = map(job.columns.extend, pasts)
        rows = [Row(*each, whole=True) for each in zip(tokens.tolist(), paths)]
        offers = runner.step([job.cache], [rows])
        gains = [job.gains(Hypothesis(), *each) for each in zip(rows, offers)]
        return torch.from_numpy(numpy.stack(gains)), {"row": torch.arange(len(rows))}

    yield from ()
    beams, scores = search.search(torch.tensor([job.start]), {"row": torch.tensor([0])}, step)
    outputs = []
    for tokens, score in zip(beams[0].tolist(), scores[0].tolist()):
        is_cut = job.end not in tokens
        tokens = tokens if is_cut else tokens[: tokens.index(job.end) + 1]
        outputs.append(Output("", tokens, score, None, is_cut))
    return sorted(outputs, key=lambda output: -output.score)[: options.n_best]
