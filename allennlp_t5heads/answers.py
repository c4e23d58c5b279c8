"""The one way from a record to an answer, whatever command or method asks."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence

import torch

from allennlp_t5heads.data.pairs import Prompt
from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.decoding.options import SearchOptions

logger = logging.getLogger(__name__)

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
            "predicted_label": self.label,
            "label_probabilities": self.probabilities,
            "n_best": [output._asdict() for output in self.outputs] if has_more else None,
        }


FIELDS = tuple(Answer([Output("", [], 0.0, 0.0, False)]).fields())


class Question:
    """One record with its options: the `requests` to search, and the `answer` that they make.

    What the record says wins over the options, and those over the task's labels. `ranks_labels`
    also finds each label's probability. A `target` is scored in place of a search.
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
        is_blank = about.get("blank") and target is None
        ranks_all = ranks_labels and bool(self._labels) and not (options.samples or is_blank)
        keep_sentinels = bool(about.get("keep_sentinels"))
        source = [] if is_blank else prompt.ids
        self.requests = [Request(source, options, target, ranks_all, keep_sentinels)]

    def answer(self, found: Found) -> Answer:
        ((request,), (outputs,)) = self.requests, found
        probabilities = None
        if request.ranks_all:
            shares = torch.tensor([out.score for out in outputs], dtype=torch.float64).softmax(0)
            probabilities = dict.fromkeys(request.options.choices or (), 0.0)
            probabilities.update(zip((output.text for output in outputs), shares.tolist()))
        was_cut = bool(self.about.get("source_truncated"))
        best = [out._replace(source_truncated=was_cut) for out in outputs[: request.options.n_best]]
        return Answer(best, self._stored(best[0].text), probabilities)

    def _stored(self, text: str) -> Any:
        """A label that the row itself stores as a number comes back as one."""
        label = next((stored for stored, own in self._labels.items() if own == text), None)
        if label is not None and isinstance(self.about.get("label"), (int, float)):
            with suppress(ValueError):
                return json.loads(label)
        return label


def questions(
    prompts: Sequence[Prompt], options: SearchOptions, ranks_labels: bool = False
) -> List[Question]:
    """`options` may hold a target prefix for each."""
    return [Question(*row, ranks_labels) for row in zip(prompts, options.for_each(len(prompts)))]


def answers(asked: Sequence[Question], search: Callable[[List[Request]], Found]) -> List[Answer]:
    """Searches the requests of all questions together."""
    found = iter(search([request for question in asked for request in question.requests]))
    return [question.answer(list(islice(found, len(question.requests)))) for question in asked]


def output_line(fields: Mapping[str, Any], about: Mapping[str, Any]) -> Dict[str, Any]:
    """A record's other keys, which stay as they are, and then its answer's `fields`."""
    line = dict(about.get("carried") or {})
    for key in FIELDS:
        if fields.get(key) is not None:
            name, number = key, 1
            while name in line:
                number += 1
                name = f"{key}_{number}"
            if name != key:
                _say_renamed(key, name)
            line[name] = fields[key]
    return line


@lru_cache(maxsize=None)
def _say_renamed(key: str, name: str) -> None:
    logger.warning(f'The input has a "{key}" of its own, so the answer\'s is "{name}".')
