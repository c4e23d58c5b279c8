"""What the user should hear about generated text."""

import logging
import re
from collections import Counter
from typing import AbstractSet, Iterator, Sequence

from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.tokenization.tokenizer import UNKNOWN

logger = logging.getLogger(__name__)

_LOOP = re.compile(r"(.{1,64}?)\1{2,}", re.DOTALL)  # in a text with a character for each token
_LOOP_TOKENS = 8
_REMEDIES = {
    "truncated": "were truncated at {limit}. Raise the limit, unless the model is repeating "
    "itself.",
    "unknown_token": f'hold the unknown token, shown as "{UNKNOWN}": the vocabulary lacks a '
    "character, as T5's lacks Ä and Ö. Add it with `allennlp t5heads add-tokens` and fine-tune, "
    "or use a model that has it. Banning the token makes outputs worse.",
    "repeating": "repeat themselves. Set no_repeat_ngram_size (--no-repeat-ngram-size) to 4 or so, "
    "or give the model shorter texts.",
}


def problems_of(request: Request, output: Output) -> Iterator[str]:
    """What is wrong with a text that the model wrote itself."""
    if request.target is None and request.options.choices is None:
        if UNKNOWN in output.text:
            yield "unknown_token"
        if _has_loop(output.tokens) and not _has_loop(request.source):
            yield "repeating"


def _has_loop(tokens: Sequence[int]) -> bool:
    """Whether a run comes three times in a row. Good text often repeats one, but further apart."""
    return any(len(found[0]) >= _LOOP_TOKENS for found in _LOOP.finditer("".join(map(chr, tokens))))


class OutputNotices:
    """Counts outputs that have a fault, and notices a model that only knows span corruption."""

    def __init__(self, hidden_sentinels: AbstractSet[int]) -> None:
        self._sentinels = hidden_sentinels
        self._outputs = 0
        self._problems: "Counter[str]" = Counter()
        self._limit = ""

    def observe(self, found: Sequence[Sequence[Output]], options: SearchOptions) -> None:
        best = [outputs[0] for outputs in found]
        self._outputs += len(best)
        self._problems["truncated"] += sum(output.truncated for output in best)
        self._problems.update(problem for output in best for problem in output.problems)
        self._limit = f"max_steps ({options.max_steps} tokens)"
        if options.extra_steps is not None:
            self._limit += f" or extra_steps ({options.extra_steps} past the source's length)"
        hiding = (output for output in best if "<extra_id_" not in output.text)
        if not all(self._sentinels.isdisjoint(output.tokens) for output in hiding):
            self._sentinels = frozenset()  # Once is enough.
            logger.warning(
                "The model answers with tokens such as <extra_id_0>, as one does that was only "
                "pretrained on span corruption, like raw mT5: it needs fine-tuning on your task. "
                "They are left out of the text, unless you ask with keep_sentinels."
            )

    def report(self) -> None:
        """Say how many outputs had each fault since the last report."""
        problems, self._problems = +self._problems, Counter()
        for problem, count in problems.items():
            remedy = _REMEDIES[problem].format(limit=self._limit)
            logger.warning(f"{count} of {self._outputs} outputs {remedy}")
        self._outputs = 0
