"""Runs many searches in the same steps, and gives a slot to the next as soon as it is free.

Jobs of one client start in their order. Clients take turns, by the tokens of their sources, and one
that has no job running waits for no slot. So nobody waits for another's many or long jobs.
"""

import math
from collections import deque
from itertools import chain, islice
from typing import Callable, Deque, Dict, Hashable, Iterator, List, Optional, Sequence, Set, Tuple

from allennlp_t5heads.decoding.allennlp_parts import own_search, search_with_parts
from allennlp_t5heads.decoding.beams import beam_search
from allennlp_t5heads.decoding.choices import MOST_ROWS, choices_for, choosing, scoring
from allennlp_t5heads.decoding.greedy import greedy_search
from allennlp_t5heads.decoding.jobs import Job, Output, Request, Search
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.runners import runner_for
from allennlp_t5heads.decoding.sampling import Seeds, sampling
from allennlp_t5heads.engine.rows import Offer
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.tokenization import TextTokenizer

_BEAMS_A_SLOT = 8


class Scheduler:
    """Add requests and take steps, from one thread. Texts, bans and choices need a `tokenizer`."""

    # A server lowers these.
    room = math.inf  # the tokens that running jobs may cache
    step_tokens = math.inf  # of the new sources that a step encodes

    def __init__(
        self,
        module: EncoderDecoder,
        tokenizer: Optional[TextTokenizer] = None,
        precision: str = "float32",
        slots: int = SearchOptions.batch_size,
    ) -> None:
        self.module, self.tokenizer = module, tokenizer
        self.slots, self.vocabulary = slots, module.geometry.vocab_size
        if tokenizer is not None:  # Ids past the tokenizer's have no text.
            self.vocabulary = min(self.vocabulary, len(tokenizer))
        self.runner = runner_for(module, precision, self.vocabulary)
        self.running: List[Job] = []
        self._unfinished: Set[Job] = set()
        self._waiting: Dict[Hashable, Deque[Job]] = {}  # by client
        self._clock = 0  # the tokens of all sources admitted so far
        self._due: Dict[Hashable, int] = {}  # by that clock, for each client's next job
        self._encodings: Dict[Iterator[Optional[list]], List[Job]] = {}  # the next first
        self._finished: List[Job] = []

    def __len__(self) -> int:
        """The jobs that `step` has yet to return."""
        return len(self._unfinished) + len(self._finished)

    def add(self, request: Request, seeds: Optional[Seeds] = None) -> Job:
        """Refuses a bad request. With `seeds`, a source that comes again gets other samples."""
        return self.enter(self.plan(request, seeds or Seeds()))

    def enter(self, job: Job, client: Hashable = None) -> Job:
        job.client = client
        if job.outputs:
            self._finished.append(job)
        else:
            self._unfinished.add(job)
            self._waiting.setdefault(client, deque()).append(job)
            self._due.setdefault(client, self._clock + len(job.source))
        return job

    def cancel(self, job: Job) -> None:
        """Forget a job, wherever it is. `step` never returns it."""
        self._unfinished.discard(job)
        if job.cache is not None:
            self.runner.release(job.cache)
            self.running.remove(job)
            job.cache, job.next_rows = None, ()
            job.search.close()
        elif job in self._waiting.get(job.client, ()):
            self._leave_line(job)
        elif job in self._finished:
            self._finished.remove(job)

    def step(self) -> List[Job]:
        """Admit what there is room for, and take a step. Return the jobs that have finished."""
        self._admit()
        if jobs := list(self.running):
            rows = [job.next_rows for job in jobs]
            offers = iter(self.runner.step([job.cache for job in jobs], rows))
            for job in jobs:
                if self.runner.cheap_rows > 1:
                    job.spare_rows = self.runner.cheap_rows // len(jobs) - 1
                self._advance(job, list(islice(offers, len(job.next_rows))))
        finished, self._finished = self._finished, []
        return finished

    def run(
        self,
        requests: Sequence[Request],
        on_progress: Optional[Callable[[int], object]] = None,
        seeds: Optional[Seeds] = None,
    ) -> List[List[Output]]:
        """Each request's outputs, best first. `on_progress` hears how many have finished."""
        # Longest first, so that the last steps are full, and too little memory shows at once.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].source))
        seeds = seeds or Seeds()
        places = {self.add(requests[index], seeds): index for index in order}
        while self:
            finished = self.step()
            for job in finished:
                if isinstance(job.error, InputError) and job.request.place:
                    raise InputError(f"{job.request.place}: {job.error.message}")
                if job.error is not None:
                    raise job.error
            if finished and on_progress is not None:
                on_progress(len(finished))
        return [job.outputs for job in sorted(places, key=places.__getitem__)]

    def certain_text(self, job: Job) -> str:
        """How the job's best output is sure to begin. Beams and choices show only at the end."""
        if job.outputs or self.tokenizer is None:
            return job.outputs[0].text if job.outputs else ""
        (text,) = self.tokenizer.decode([job.written.tokens], job.request.keep_sentinels)
        return text.rstrip("\ufffd").rstrip()  # It may be half of a character, or a last space.

    def plan(self, request: Request, seeds: Seeds) -> Job:
        """The first half of `add`, which may be slow and is for any thread. `enter` is the rest."""
        job = Job(request, self.module.geometry, self.tokenizer)
        if job.source:
            self.module.encoder.check_length(len(job.source))
            job.search, job.slots, written = self._search_for(job, seeds)
            job.room = len(job.source) + written
        else:
            job.outputs = [Output("", [job.end], 0.0, 0.0, False, [0.0])]
        return job

    def _search_for(self, job: Job, seeds: Seeds) -> Tuple[Search, int, int]:
        """The search, its slots, and the most tokens that it keeps in the cache."""
        request, options, decoder = job.request, job.options, self.module.decoder
        if request.target is not None:
            decoder.check_length(len(request.target))
            return scoring(job, request.target), 1, len(request.target)
        generators = []
        if options.samples and not request.ranks_all:
            generators = seeds.generators(options.seed, job.source, options.n_best)
        if options.choices is not None:
            assert self.tokenizer is not None
            choices = choices_for(self.tokenizer, options)
            if not choices.texts:
                raise InputError(f"No choice is allowed by {job.rules.names()}. Loosen one.")
            decoder.check_length(choices.longest)
            width = min(len(choices.texts), MOST_ROWS)
            return choosing(job, choices, generators), 1, width * choices.longest
        options.check(self.vocabulary, decoder.positions.limit)
        if options.own_search is not None:
            return own_search(job, self.runner), 1, options.beam_size * job.limit
        if generators:
            width = min(options.n_best, options.batch_size)
            return sampling(job, generators), width, width * job.limit
        is_greedy = options.beam_size == 1 and options.repetition_penalty == 1
        search = greedy_search if is_greedy else beam_search
        if options.constraints or options.sampler:
            search = search_with_parts
        slots = max(1, options.beam_size // _BEAMS_A_SLOT)
        return search(job), slots, options.beam_size * job.limit

    def _admit(self) -> None:
        """Long sources take turns to be encoded, a stretch at each step, so they stall no job."""
        if self._encodings:
            encoding = next(iter(self._encodings))
            self._encode(encoding, self._encodings.pop(encoding))
        short = []
        for job in self._admitted() if self._waiting else ():
            if len(job.source) > self.step_tokens:
                self._encodings[self.runner.encode([job.source])] = [job]
            else:
                short.append(job)
        if short:
            self._encode(self.runner.encode([job.source for job in short]), short)

    def _admitted(self) -> Iterator[Job]:
        """Takes the jobs that may start now out of their lines."""
        entering = list(chain.from_iterable(self._encodings.values()))
        started = [*self.running, *entering]
        slots, tokens = sum(job.slots for job in started), sum(job.room for job in started)
        served, encoded = {job.client for job in started}, 0
        passed = {job.client for job in entering}
        while clients := [client for client in self._waiting if client not in passed]:
            client = min(clients, key=self._due.__getitem__)
            job = self._waiting[client][0]
            has_slot = client not in served or slots + job.slots <= self.slots
            # A job gets half of the free room at most, so large ones leave some for small ones.
            if not has_slot or (served and 2 * job.room > self.room - tokens):
                passed.add(client)
                continue
            if len(job.source) > self.step_tokens:
                passed.add(client)
            elif (encoded := encoded + len(job.source)) > self.step_tokens:
                return
            served.add(client)
            slots, tokens = slots + job.slots, tokens + job.room
            self._clock += len(job.source)
            self._leave_line(job)
            yield job

    def _leave_line(self, job: Job) -> None:
        line = self._waiting[job.client]
        line.remove(job)
        if line:
            self._due[job.client] = self._clock + len(line[0].source)
        else:
            del self._waiting[job.client], self._due[job.client]

    def _encode(self, encoding: Iterator[Optional[list]], jobs: List[Job]) -> None:
        """One stretch of it. A job may have been cancelled since the last."""
        if self._unfinished.isdisjoint(jobs):
            return
        caches = next(encoding)
        if caches is None:
            self._encodings[encoding] = jobs
        for job, cache in zip(jobs, caches or ()):
            if job in self._unfinished:
                job.cache = cache
                self.running.append(job)
                self._advance(job, None)
            else:
                self.runner.release(cache)

    def _advance(self, job: Job, offers: Optional[List[Offer]]) -> None:
        try:
            job.check(offers or ())
            job.next_rows = job.search.send(offers)  # type: ignore[arg-type]
            return
        except StopIteration as stop:
            job.outputs = self._with_texts(job, stop.value)
        except Exception as error:  # One job's error touches no other.
            job.error = error
        self.cancel(job)
        self._finished.append(job)

    def _with_texts(self, job: Job, outputs: List[Output]) -> List[Output]:
        is_choice = job.options.choices is not None and job.request.target is None
        if self.tokenizer is None or is_choice:  # A choice comes back as it was written.
            return outputs
        texts = self.tokenizer.decode([each.tokens for each in outputs], job.request.keep_sentinels)
        return [output._replace(text=text) for output, text in zip(outputs, texts)]
