"""The one way from a record to an answer, whatever command or method asks."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence

import torch

from allennlp_t5heads.data.documents import Document
from allennlp_t5heads.data.pairs import Prompt
from allennlp_t5heads.data.records import ClassNumber, unused_name
from allennlp_t5heads.decoding.jobs import Job, Output, Request
from allennlp_t5heads.decoding.notices import problems_of
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.errors import warn_once

Found = List[List[Output]]  # for each request, its outputs


class Answer(NamedTuple):
    outputs: List[Output]  # best first
    label: Any = None  # the best output as the data stores it, if the task has labels
    probabilities: Optional[Dict[str, float]] = None  # of the choices, if they were all ranked

    def fields(self) -> Dict[str, Any]:
        """What a line of `allennlp predict` says of it. One that is None is left out."""
        best, has_more = self.outputs[0], len(self.outputs) > 1
        return {
            "predicted_text": best.text,
            "predictions": best.tokens,
            "predicted_log_probs": best.score,
            "truncated": best.truncated,
            "source_truncated": best.source_truncated,
            "problems": list(best.problems),
            "predicted_label": self.label,
            "label_probabilities": self.probabilities,
            "n_best": [output._asdict() for output in self.outputs] if has_more else None,
        }


FIELDS = tuple(Answer([Output("", [], 0.0, 0.0, False)]).fields())


class Question:
    """One record with its options: the `requests` to search, and the `answer` that they make.

    What the record says wins over the options, and those over the task's labels. `ranks_labels`
    also finds each label's probability. A `target` is scored in place of a search.
    A document has a request for each sentence, unless its whole output is given or has a form.
    """

    def __init__(
        self,
        prompt: Prompt,
        options: SearchOptions,
        ranks_labels: bool = False,
        target: Optional[Sequence[int]] = None,
    ) -> None:
        self.about = about = prompt.about
        self._labels: Dict[str, str] = about.get("labels") or {}
        choices = about.get("choices") or options.choices or self._labels.values()
        prefix = about.get("target_prefix") or options.target_prefixes
        options = replace(options, choices=tuple(choices) or None, target_prefixes=prefix)
        if about.get("grammar"):
            options = options.updated(**about["grammar"])
        is_blank = about.get("blank") and target is None
        ranks_all = ranks_labels and bool(self._labels) and not (options.samples or is_blank)
        keep_sentinels = bool(about.get("keep_sentinels"))
        is_whole = target is not None or needs_whole_source(options)
        self._document: Document = (None if is_whole else about.get("document")) or Document(
            [[] if is_blank else prompt.ids], ["", ""], bool(about.get("source_truncated"))
        )
        first, *others = self._document.sources
        self.requests = [Request(first, options, target, ranks_all, keep_sentinels)]
        if others:
            free = self.requests[0]._replace(options=replace(options, target_prefixes=""))
            self.requests += [free._replace(source=source) for source in others]
        self._settled_count, self._settled = 0, self._document.gaps[0]

    def certain_text(self, scheduler: Scheduler, jobs: Sequence[Job]) -> str:
        """How the best output is sure to begin, given the job of each request, or of the first few.

        It only grows, and is the whole text once all have finished.
        """
        for job in jobs[self._settled_count :]:
            if not job.outputs:
                return self._settled + scheduler.certain_text(job)
            self._settled += self._document.continued(self._settled_count, job.outputs[0].text)
            self._settled_count += 1
        return self._settled

    def answer(self, found: Found) -> Answer:
        request, outputs = self.requests[0], found[0]
        probabilities = None
        if request.ranks_all:
            shares = torch.tensor([out.score for out in outputs], dtype=torch.float64).softmax(0)
            probabilities = dict.fromkeys(request.options.choices or (), 0.0)
            probabilities.update(zip((output.text for output in outputs), shares.tolist()))
        ranks = range(min(max(map(len, found)), request.options.n_best))
        best = [self._joined([own[min(rank, len(own) - 1)] for own in found]) for rank in ranks]
        return Answer(best, self._stored(best[0].text), probabilities)

    def _joined(self, outputs: Sequence[Output]) -> Output:
        """One output of each request, as one. Its score is their mean, which keeps their order."""
        known = [each.log_prob for each in outputs if each.log_prob is not None]
        problems = (found for row in zip(self.requests, outputs) for found in problems_of(*row))
        return Output(
            self._document.joined([each.text for each in outputs]),
            [token for each in outputs for token in each.tokens],
            math.fsum(each.score for each in outputs) / len(outputs),
            math.fsum(known) if known else None,
            any(each.truncated for each in outputs),
            [value for each in outputs for value in each.token_log_probs or ()] or None,
            self._document.was_cut,
            sorted(set(problems), reverse=True),
        )

    def _stored(self, text: str) -> Any:
        """The label in the form of the row's own, or else of those that the model learnt from."""
        label = next((stored for stored, own in self._labels.items() if own == text), None)
        own = self.about.get("label")
        if label is None or isinstance(own, str):
            return label
        if isinstance(own, ClassNumber) and set(self._labels) <= set(own.names):
            return own.names.index(label)
        if own is not None or self.about.get("numeric_labels"):
            with suppress(ValueError):
                return json.loads(label)
        return label


def needs_whole_source(options: SearchOptions) -> bool:
    """Whether they say what a whole output may be, which no sentence alone could follow."""
    return options.choices is not None or options.has_grammar


def questions(
    prompts: Sequence[Prompt], options: SearchOptions, ranks_labels: bool = False
) -> List[Question]:
    """`options` may hold a target prefix for each."""
    return [Question(*row, ranks_labels) for row in zip(prompts, options.for_each(len(prompts)))]


def answers(asked: Sequence[Question], search: Callable[[List[Request]], Found]) -> List[Answer]:
    """Searches the requests of all questions together."""
    requests: List[Request] = []
    for number, question in enumerate(asked, 1):
        path, line = question.about.get("path"), question.about.get("line")
        place = f"{path}, line {line}" if path else f"Text {number}" * (len(asked) > 1)
        requests += [request._replace(place=place) for request in question.requests]
    found = iter(search(requests))
    return [question.answer(list(islice(found, len(question.requests)))) for question in asked]


def output_line(fields: Mapping[str, Any], about: Mapping[str, Any]) -> Dict[str, Any]:
    """A record's other keys, which stay as they are, and then its answer's `fields`."""
    line = dict(about.get("carried") or {})
    for key in FIELDS:
        if fields.get(key) is not None:
            name = unused_name(key, line)
            if name != key:
                warn_once(f'The input has a "{key}" of its own, so the answer\'s is "{name}".')
            line[name] = fields[key]
    return line
