"""Runs many searches in the same steps, and gives a slot to the next as soon as it is free."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Callable, Deque, Dict, Iterator, List, Optional, Sequence

from allennlp_t5heads.decoding.allennlp_parts import own_search, search_with_parts
from allennlp_t5heads.decoding.beams import beam_search
from allennlp_t5heads.decoding.choices import choices_for, choosing, scoring
from allennlp_t5heads.decoding.greedy import greedy_search
from allennlp_t5heads.decoding.jobs import Job, Output, Request, Search
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.runners import runner_for
from allennlp_t5heads.decoding.sampling import Seeds, sampling
from allennlp_t5heads.engine.rows import Offer, Row
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.tokenization import TextTokenizer

_BEAMS_A_SLOT = 8


@dataclass
class _Progress:
    search: Search
    slots: int = 1
    cache: Any = None  # from when its source is encoded
    rows: List[Row] = field(default_factory=list)  # of its next step


class Scheduler:
    """Add requests and take steps, from one thread. Texts, bans and choices need a `tokenizer`."""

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
        self.waiting: Deque[Job] = deque()
        self.running: List[Job] = []
        self._progress: Dict[Job, _Progress] = {}
        self._entering: List[Job] = []  # those whose sources are being encoded
        self._encoding: Iterator[Optional[List[Any]]] = iter(())
        self._finished: List[Job] = []

    def __len__(self) -> int:
        """The jobs that `step` has yet to return."""
        return len(self._progress) + len(self._finished)

    def add(self, request: Request, seeds: Optional[Seeds] = None) -> Job:
        """Refuses a bad request. With `seeds`, a source that comes again gets other samples."""
        job = Job(request, self.module.geometry, self.tokenizer)
        if not request.source:
            job.outputs = [Output("", [job.end], 0.0, 0.0, False, [0.0])]
            self._finished.append(job)
            return job
        self.module.encoder.check_length(len(request.source))
        self._progress[job] = self._plan(job, seeds or Seeds())
        self.waiting.append(job)
        return job

    def cancel(self, job: Job) -> None:
        """Forget a job, wherever it is. `step` never returns it."""
        progress = self._progress.pop(job, None)
        if progress is not None and progress.cache is not None:
            self.runner.release(progress.cache)
        for place in (self.running, self._finished, self.waiting):
            if job in place:
                place.remove(job)
                break

    def step(self) -> List[Job]:
        """Admit what there is room for, and take a step. Return the jobs that have finished."""
        self._admit()
        if self.running:
            jobs = list(self.running)
            running = [self._progress[job] for job in jobs]
            rows = [progress.rows for progress in running]
            offers, start = self.runner.step([progress.cache for progress in running], rows), 0
            for job, own in zip(jobs, rows):
                job.spare_rows = self.runner.cheap_rows // len(jobs) - 1
                self._advance(job, offers[start : start + len(own)])
                start += len(own)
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
                if isinstance(job.error, InputError) and len(requests) > 1:
                    raise InputError(f"Text {places[job] + 1}: {job.error.message}")
                if job.error is not None:
                    raise job.error
            if finished and on_progress is not None:
                on_progress(len(finished))
        return [job.outputs for job in sorted(places, key=places.__getitem__)]

    def stream(self, job: Job) -> Iterator[str]:
        """Step until `job` has finished, and give its text in pieces as they become certain."""
        given = ""
        while self:
            self.step()
            if job.error is not None:
                raise job.error
            text = self.certain_text(job)
            if len(text) > len(given):
                yield text[len(given) :]
                given = text

    def certain_text(self, job: Job) -> str:
        """How the job's best output is sure to begin. Beams and choices show only at the end."""
        if job.outputs or self.tokenizer is None:
            return job.outputs[0].text if job.outputs else ""
        (text,) = self.tokenizer.decode([job.written], job.request.keep_sentinels)
        return text.rstrip("\ufffd").rstrip()  # It may be half of a character, or a last space.

    def _plan(self, job: Job, seeds: Seeds) -> _Progress:
        request, options, decoder = job.request, job.options, self.module.decoder
        if request.target is not None:
            decoder.check_length(len(request.target))
            return _Progress(scoring(job, request.target))
        generators = []
        if options.samples and not request.ranks_all:
            generators = seeds.generators(options.seed, request.source, options.n_best)
        if options.choices is not None:
            assert self.tokenizer is not None
            choices = choices_for(self.tokenizer, options)
            if not choices.texts:
                raise InputError(f"No choice is allowed by {job.rules.names()}. Loosen one.")
            decoder.check_length(choices.longest)
            return _Progress(choosing(job, choices, generators))
        options.check(self.vocabulary, decoder.positions.limit)
        if options.own_search is not None:
            run = lambda rows: self.runner.step([self._progress[job].cache], [rows])  # noqa: E731
            return _Progress(own_search(job, run))
        if generators:
            return _Progress(sampling(job, generators), min(options.n_best, options.batch_size))
        is_greedy = options.beam_size == 1 and options.repetition_penalty == 1
        search = greedy_search if is_greedy else beam_search
        if options.constraints or options.sampler:
            search = search_with_parts
        return _Progress(search(job), max(1, options.beam_size // _BEAMS_A_SLOT))

    def _admit(self) -> None:
        """A long source is encoded a stretch at each step, so that it stalls no running job."""
        if not self._entering:
            used = sum(self._progress[job].slots for job in self.running)
            while self.waiting and (
                not used or used + self._progress[self.waiting[0]].slots <= self.slots
            ):
                self._entering.append(self.waiting.popleft())
                used += self._progress[self._entering[-1]].slots
            if not self._entering:
                return
            self._encoding = self.runner.encode([job.request.source for job in self._entering])
        caches = next(self._encoding)
        if caches is None:
            return
        entering, self._entering = self._entering, []
        for job, cache in zip(entering, caches):
            if job in self._progress:
                self._progress[job].cache = cache
                self.running.append(job)
                self._advance(job, None)
            else:  # It was cancelled meanwhile.
                self.runner.release(cache)

    def _advance(self, job: Job, offers: Optional[List[Offer]]) -> None:
        progress = self._progress[job]
        try:
            job.check(offers or ())
            progress.rows = progress.search.send(offers)  # type: ignore[arg-type]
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
