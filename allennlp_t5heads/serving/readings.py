"""From what a request asks to the scheduler's jobs, and from those to its answers."""

from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set

from allennlp_t5heads.answers import Answer, Question
from allennlp_t5heads.data.grammars import GRAMMARS
from allennlp_t5heads.data.reader import Input
from allennlp_t5heads.decoding.alternatives import Alternatives
from allennlp_t5heads.decoding.jobs import Job
from allennlp_t5heads.decoding.options import SearchOptions, for_stream
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.serving import limits
from allennlp_t5heads.serving.transcript import END, LENGTH, Token, Transcript

_STEERING = ("banned", *GRAMMARS)  # options that need tables of the vocabulary


class Ask(NamedTuple):
    source: Input
    options: Dict[str, Any]  # over the model's own
    samples: bool = True  # False: not even if the model's own options do

    @property
    def steers(self) -> bool:
        keys = [*self.options, *(self.source if isinstance(self.source, dict) else ())]
        return any(name in keys for name in _STEERING)


class Form(NamedTuple):
    """How a request wants its answers."""

    stream: bool = False
    stops: Sequence[str] = ()
    keeps_stop: bool = False  # in the text
    alternatives: int = 0  # the likeliest tokens at each place
    is_line: bool = False  # of `predict`: with each label's probability, and without transcripts


class Reading:
    """One text of a request: its jobs, and a transcript of each of its outputs."""

    def __init__(
        self, question: Question, jobs: List[Job], form: Form, spellings: Sequence[bytes]
    ) -> None:
        self.question, self.jobs, self.options = question, jobs, jobs[0].options
        self.source_tokens = sum(len(job.source) for job in jobs)
        # Only a single output shows while it is being written.
        self.is_followed = form.stream or (bool(form.stops) and self.options.n_best == 1)
        self._transcript = partial(
            Transcript, spellings, self.jobs[0].end, form.stops, form.keeps_stop
        )
        self.followed = self._transcript()
        self._job_number = self._token_number = 0  # of the next token to follow
        self._alternatives = {
            job: Alternatives() for job in jobs if form.alternatives and job.source
        }
        for job, noted in self._alternatives.items():
            job.search = noted.noted_in(job.search, form.alternatives)

    def follow(self, scheduler: Scheduler) -> None:
        """Read what has been written since the last call. For the scheduler's thread."""
        tokens: List[Token] = []
        for job in islice(self.jobs, self._job_number, None):
            new = list(self._tokens(job, 0, self._token_number))
            tokens += new
            self._token_number += len(new)
            if not job.outputs:
                break
            self._job_number, self._token_number = self._job_number + 1, 0
        if tokens:
            finish = self._finish(0) if self._job_number == len(self.jobs) else None
            self.followed.read(tokens, self.question.certain_text(scheduler, self.jobs), finish)

    def answer(self) -> Answer:
        return self.question.answer([job.outputs for job in self.jobs])

    def transcripts(self) -> Iterator[Transcript]:
        """Once it has finished, the best first."""
        if self.is_followed:
            yield self.followed
            return
        for rank, output in enumerate(self.answer().outputs):
            transcript = self._transcript()
            tokens = (token for job in self.jobs for token in self._tokens(job, rank))
            transcript.read(tokens, output.text, self._finish(rank))
            yield transcript

    def _tokens(self, job: Job, rank: int, start: int = 0) -> Iterator[Token]:
        ids: Sequence[int] = job.written.tokens
        log_probs: Optional[Sequence[float]] = job.written.log_probs
        if job.outputs:
            output = job.outputs[: rank + 1][-1]
            ids, log_probs = output.tokens, output.token_log_probs
        noted = self._alternatives.get(job)
        likeliest = islice(noted.along(ids), start, None) if noted else repeat([])
        return map(Token, ids[start:], log_probs[start:] if log_probs else repeat(None), likeliest)

    def _finish(self, rank: int) -> str:
        return LENGTH if any(job.outputs[: rank + 1][-1].truncated for job in self.jobs) else END


class Planner:
    """Tokenizes and checks a request. Any thread may use it."""

    def __init__(self, predictor: T5HeadsPredictor, scheduler: Scheduler) -> None:
        self.predictor, self._scheduler = predictor, scheduler
        self._own = replace(predictor.model.search_options(), model_name="MODEL")  # not its path
        self._spellings = predictor.model.tokenizer.token_bytes()
        self._spellings += [b""] * (predictor.model.t5.geometry.vocab_size - len(self._spellings))

    def readings(self, asks: Sequence[Ask], form: Form) -> List[Reading]:
        _check_outputs(len(asks))
        readings, seeds, outputs = [], Seeds(), 0
        steerings: Set[str] = set()
        for number, ask in enumerate(asks, 1):
            try:
                question = self._question(ask, form)
                options = question.requests[0].options
                outputs += outputs_of(question)
                _check_outputs(outputs)
                steerings.add(repr([getattr(options, name) for name in _STEERING]))
                if len(steerings) > limits.STEERINGS:
                    raise InputError(
                        f"A request may hold {limits.STEERINGS} different settings of "
                        f"{', '.join(_STEERING)}. Send the rest in another."
                    )
                jobs = [self._scheduler.plan(request, seeds) for request in question.requests]
            except InputError as error:
                raise placed(error, number, len(asks)) from None
            readings.append(Reading(question, jobs, form, self._spellings))
        return readings

    def _question(self, ask: Ask, form: Form) -> Question:
        options = self._options(ask, form)
        pair = self.predictor.reader.to_pair(ask.source)
        limits.check_list("choices", pair.choices or ())
        return self.predictor.questions([pair], options, form.is_line)[0]

    def _options(self, ask: Ask, form: Form) -> SearchOptions:
        given = {name: value for name, value in ask.options.items() if value is not None}
        given = for_stream(given) if form.stream else given
        if not isinstance(given.get("target_prefixes", ""), str):
            raise InputError("target_prefixes must be one text here.")
        options = (self._own if ask.samples else self._own.unsampled()).updated(**given)
        if not (form.is_line or options.samples or "beam_size" in given):  # Its `n` knows no beams.
            options = replace(options, beam_size=max(options.beam_size, options.n_best))
        limits.check(options, self._own)
        for name in given.keys() & {"choices", "banned"}:
            limits.check_list(name, getattr(options, name))
        if form.alternatives and options.own_search is not None:
            raise InputError("This model's own search cannot give the likeliest tokens.")
        return options


def outputs_of(question: Question) -> int:
    """What it counts for against the limits."""
    options = question.requests[0].options
    least = limits.GRAMMAR_OUTPUTS if options.has_grammar else 1
    return len(question.requests) * max(options.n_best, least)


def placed(error: Exception, number: int, count: int) -> Exception:
    """An error in one of several texts says which."""
    is_plain = type(error) is InputError and count > 1
    return InputError(f"Text {number}: {error}") if is_plain else error


def _check_outputs(count: int) -> None:
    if count > limits.OUTPUTS:
        raise limits.Refusal(
            413,
            f"A request may ask for {limits.OUTPUTS:,} outputs: its texts or their sentences, "
            f"times n_best, or {limits.GRAMMAR_OUTPUTS} with a grammar. Send it in parts.",
        )
