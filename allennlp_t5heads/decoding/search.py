"""The one loop behind greedy search, beams, sampling, constraints and streaming."""

import re
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Callable, Iterator, List, Optional, Sequence

import torch
from allennlp.nn.beam_search import LengthNormalizedSequenceLogProbabilityScorer

from allennlp_t5heads.decoding.allennlp_parts import run_own_search
from allennlp_t5heads.decoding.beams import IMPOSSIBLE, Beams
from allennlp_t5heads.decoding.choosing import Chooser
from allennlp_t5heads.decoding.decoder import PreparedDecoder
from allennlp_t5heads.decoding.jobs import Job, Output, Request
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.rules import path_for, steering_options
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import by_length
from allennlp_t5heads.layers.precision import without_autocast
from allennlp_t5heads.tokenization import TextTokenizer

_PARKING_SHARE = 0.4  # of a batch: with fewer sentences left, it waits for other batches' last ones
_STEPS_BETWEEN_LOOKS = 4  # for finished sentences, on a device that has to stop for each look
# Half of a character, or a space that a tokenizer may yet take away, as in "do n't".
_UNCERTAIN_END = re.compile(r"( n'?| '[vr]?|[\s\ufffd])+$")


class Search:
    """One call's search. Texts, bans, choices and prefixes need the `tokenizer`."""

    def __init__(
        self,
        decoder: PreparedDecoder,
        requests: Sequence[Request],
        options: SearchOptions,
        tokenizer: Optional[TextTokenizer] = None,
        *,
        scored: bool = True,
        keep_sentinels: bool = False,
        stops_at_end: bool = True,
        seeds: Optional[Seeds] = None,
    ) -> None:
        """Unless `scored`, scores mean nothing. `seeds` carries on from an earlier call."""
        self.decoder, self.requests, self.options = decoder, requests, options
        self.tokenizer, self.keep_sentinels = tokenizer, keep_sentinels
        self.end = decoder.geometry.eos_token_id if stops_at_end else -1
        self.chooser = Chooser(decoder, options, tokenizer, scored)
        options.check(self.chooser.vocabulary, decoder.parts.decoder.positions.limit)
        self.scorer = options.scorer
        if options.length_penalty is not None or self.scorer is None:
            penalty = 1.0 if options.length_penalty is None else options.length_penalty
            self.scorer = LengthNormalizedSequenceLogProbabilityScorer(penalty)
        self.jobs = list(self._jobs(seeds or Seeds()))

    def run(self, on_progress: Optional[Callable[[int], object]] = None) -> List[List[Output]]:
        """Each request's outputs, best first. `on_progress` hears how many requests finished."""
        finished = reported = 0
        for count in chain([0], self._steps()):
            finished += count
            done = len(self.requests) * (finished + 1) // (len(self.jobs) + 1)
            if on_progress is not None and done > reported:
                on_progress(done - reported)
                reported = done
        return self.results()

    def results(self) -> List[List[Output]]:
        found: List[List[Output]] = [[] for _ in self.requests]
        for job in self.jobs:
            found[job.request] += self._with_texts(job)
        blank = Output("", [self.end], 0.0, 0.0, False)
        return [
            sorted(outputs, key=lambda output: -output.score)[: self.options.n_best] or [blank]
            for outputs in found
        ]

    def stream(self) -> Iterator[str]:
        """The output of a single job, in pieces of text as they become certain."""
        given = ""
        for _ in self._steps():
            (job,) = self.jobs
            text = self._with_texts(job)[0].text if job.outputs else self._certain_text(job)
            if len(text) > len(given):
                yield text[len(given) :]
                given = text

    def _certain_text(self, job: Job) -> str:
        if self.tokenizer is None or (job.path is not None and job.path.texts):
            return ""  # A choice is given as it was written, once it is known.
        (text,) = self.tokenizer.decode(self._running.tokens_so_far()[0], self.keep_sentinels)
        return _UNCERTAIN_END.sub("", text)

    def _jobs(self, seeds: Seeds) -> Iterator[Job]:
        options, prefixes = self.options, self.options.target_prefixes
        if isinstance(prefixes, str):
            prefixes = [prefixes] * len(self.requests)
        if len(prefixes) != len(self.requests):
            raise InputError(
                f"There are {len(self.requests)} texts but {len(prefixes)} target_prefixes. Give "
                'one for each text; "" leaves an output free.'
            )
        tokenizer: Any = self.tokenizer  # There is one wherever there are choices or prefixes.
        find_path = lru_cache(maxsize=None)(partial(path_for, tokenizer, options))
        for index, (source, choices, prefix, labels) in enumerate(self.requests):
            if not source:
                continue
            limit = options.max_steps
            if options.extra_steps is not None:
                limit = min(limit, len(source) + options.extra_steps)
            choices = choices or options.choices or labels
            prefix = prefixes[index] if prefix is None else prefix
            path = (
                find_path(choices and tuple(choices), prefix, limit) if choices or prefix else None
            )
            if options.own_search is not None and path is not None:
                raise InputError("A search of your own cannot follow choices or target_prefixes.")
            if options.samples:
                for random in seeds.generators(options.seed, source, options.n_best):
                    yield Job(index, source, limit, path, random)
            else:
                yield Job(index, source, limit, path)

    def _steps(self) -> Iterator[int]:
        """Make every step of every job, and say after each how many jobs it finished.

        A step reads every weight however few rows it has, so batches pool their last sentences.
        """
        options, start = self.options, self.decoder.geometry.decoder_start_token_id
        batches = by_length([len(job.source) for job in self.jobs], options.batch_size)
        few = int(options.batch_size * _PARKING_SHARE) if len(batches) > 1 else 0
        parked: List[Beams] = []

        def run(beams: Beams, until: int) -> Iterator[int]:
            self._running = beams
            yield self._advance(beams)
            while len(beams) > until:
                yield self._advance(beams)
            if len(beams):
                with self._decoding():
                    beams.absorb([])
                parked.append(beams)

        def pooled() -> Beams:
            first, *others = parked
            parked.clear()
            with self._decoding():
                first.absorb(others)
            return first

        for batch in batches:
            jobs = [self.jobs[index] for index in batch]
            if options.own_search is not None:
                with self._decoding():
                    run_own_search(options.own_search, self.decoder, jobs, self.chooser.vocabulary)
                yield len(jobs)
                continue
            if sum(map(len, parked)) + few > options.batch_size:
                yield from run(pooled(), few)
            with self._decoding():
                stepper = self.decoder.start([job.source for job in jobs], options.beam_size)
                beams = Beams(stepper, jobs, start, self.end)
            yield from run(beams, few)
        if parked:
            yield from run(pooled(), 0)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        # Around each step and not the loop, which hands control back to a streaming caller.
        with torch.inference_mode(), without_autocast(self.decoder.device):
            yield

    def _advance(self, beams: Beams) -> int:
        """Make one step, and let the sentences that have finished leave."""
        with self._decoding():
            self.chooser.advance(beams)
            has_steps_left = [job.steps < job.limit for job in beams.jobs]
            is_due = self.chooser.follows_each_step or not all(has_steps_left)
            if not is_due and beams.jobs[0].steps % _STEPS_BETWEEN_LOOKS:
                return 0
            staying = list(map(min, beams.live.any(1).tolist(), has_steps_left))
            leaving = [row for row, stays in enumerate(staying) if not stays]
            for row in leaving:
                self._finish(beams, row)
            if leaving:
                beams.keep(staying)
            return len(leaving)

    def _finish(self, beams: Beams, row: int) -> None:
        assert self.scorer is not None
        job = beams.jobs[row]
        tokens, totals = beams.history[row : row + 1, :, -job.steps :], beams.totals[row : row + 1]
        scores = self.scorer.score(tokens, totals, self.end)
        numbers = torch.cat([totals, scores, beams.log_probs[row : row + 1]]).t().tolist()
        for ids, (total, score, log_prob) in zip(tokens[0].tolist(), numbers):
            if total > IMPOSSIBLE:
                job.outputs.append(Output.ending_at(self.end, ids, score, log_prob))
        if job.outputs:
            return
        names = steering_options(self.options, job.path is not None)
        if names == "max_steps":
            raise InputError(
                "The model's scores are not finite numbers, so its weights are damaged or its "
                "activations overflowed. Use an earlier checkpoint, or precision float32."
            )
        raise InputError(f"No output of text {job.request + 1} is allowed by {names}. Loosen one.")

    def _with_texts(self, job: Job) -> List[Output]:
        if self.tokenizer is None:
            return job.outputs
        texts = self.tokenizer.decode([out.tokens for out in job.outputs], self.keep_sentinels)
        choices = {} if job.path is None else job.path.texts
        return [
            output._replace(text=choices.get(tuple(output.tokens), text))
            for output, text in zip(job.outputs, texts)
        ]
