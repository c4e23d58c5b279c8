"""Runs a user's own AllenNLP constraints, sampler or search.

Constraints and samplers see one sentence at a time, so that sentences can still leave a batch.
"""

from typing import List, Tuple

import torch
import torch.nn.functional as F
from allennlp.nn.beam_search import BeamSearch, Sampler, StateType
from torch import Tensor

from allennlp_t5heads.decoding.beams import Beams
from allennlp_t5heads.decoding.decoder import PreparedDecoder
from allennlp_t5heads.decoding.jobs import Job, Output
from allennlp_t5heads.decoding.options import SearchOptions


def constrained(options: SearchOptions, beams: Beams, scores: Tensor) -> Tensor:
    """A copy of `scores` [sentences · beams, vocabulary] after every constraint."""
    scores = scores.clone()
    for job, rows in zip(beams.jobs, scores.split(options.beam_size)):
        if not job.steps:  # AllenNLP starts with one beam.
            job.constraint_states = [constraint.init_state(1) for constraint in options.constraints]
            rows = rows[:1]
        for constraint, state in zip(options.constraints, job.constraint_states):
            rows.copy_(constraint.apply(state, rows.unsqueeze(0))[0].clone())
    return scores


def update_constraints(options: SearchOptions, beams: Beams, parents: Tensor) -> None:
    for row, job in enumerate(beams.jobs if options.constraints else ()):
        tokens = beams.history[row : row + 1, :, -1]
        pointers = parents[row : row + 1] if job.steps > 1 else None
        job.constraint_states = [
            constraint.update_state(state, tokens, pointers)
            for constraint, state in zip(options.constraints, job.constraint_states)
        ]


def sample(options: SearchOptions, beams: Beams, scores: Tensor) -> Tuple[Tensor, ...]:
    """The gains and tokens [sentences · beams, offers], and the picks [sentences, beams]."""
    sampler, width = options.sampler, options.beam_size
    assert sampler is not None
    lowest = torch.finfo(scores.dtype).min
    scores = scores.clamp(min=lowest).masked_fill_(~beams.live.view(-1, 1), lowest)
    scores[:, beams.end].masked_fill_(~beams.live.view(-1), 0)
    results = []
    for job, rows, totals in zip(beams.jobs, scores.split(width), beams.totals):
        if job.steps:
            count = options.per_node_beam_size or width
            gains, tokens, state = sampler.sample_nodes(rows, count, job.sampler_state)
            offers = (gains + totals.unsqueeze(1)).view(1, -1)
            _, picks, job.sampler_state = sampler.sample_beams(offers, width, state)
        else:
            # The inherited `sample_beams` takes the likeliest tokens, which is not sampling.
            inherits = type(sampler).sample_beams is Sampler.sample_beams
            draw = sampler.sample_nodes if inherits else sampler.sample_beams
            state = sampler.init_state(rows[:1], 1, rows.size(1))
            gains, tokens, job.sampler_state = draw(rows[:1], width, state)
            gains, tokens = gains.expand(width, -1), tokens.expand(width, -1)
            picks = torch.arange(width, device=rows.device).unsqueeze(0)
        results.append((gains, tokens, picks))
    return tuple(torch.cat(parts) for parts in zip(*results))


def run_own_search(
    search: BeamSearch, decoder: PreparedDecoder, jobs: List[Job], vocabulary: int
) -> None:
    """Let a subclass of `BeamSearch` find the outputs. It reports scores and no log-probability."""
    width, geometry = search.beam_size, decoder.geometry
    stepper = decoder.start([job.source for job in jobs], width)

    def step(tokens: Tensor, state: StateType) -> Tuple[Tensor, StateType]:
        # The search reorders `state` as it reorders beams, and starts with one row a sentence.
        rows = slice(None, None, 1 if "beam" in state else width)
        if "beam" in state:
            stepper.follow(state["beam"].view(-1, width))
        hidden = stepper.step(tokens.view(len(jobs), -1).expand(-1, width))[rows]
        state["beam"] = torch.arange(width, device=tokens.device).repeat(len(jobs))[rows]
        log_probs = decoder.output.logits(hidden).log_softmax(1)
        spare = log_probs.size(1) - vocabulary
        return F.pad(log_probs[:, :vocabulary], (0, spare), value=-torch.inf), state

    start = torch.full_like(stepper.steps, geometry.decoder_start_token_id)
    tokens, scores = search.search(start, {}, step)
    for job, rows, row_scores in zip(jobs, tokens.tolist(), scores.tolist()):
        for row, score in zip(rows, row_scores):
            job.outputs.append(Output.ending_at(geometry.eos_token_id, row, score, None))
