"""What the user should hear about generated text."""

import logging
from typing import AbstractSet, Sequence

from allennlp_t5heads.decoding.jobs import Output
from allennlp_t5heads.decoding.options import SearchOptions

logger = logging.getLogger(__name__)


class OutputNotices:
    """Counts outputs that were cut short, and notices a model that only knows span corruption."""

    def __init__(self, hidden_sentinels: AbstractSet[int]) -> None:
        self._sentinels = hidden_sentinels
        self._outputs = self._truncated = 0
        self._limit = ""

    def observe(self, found: Sequence[Sequence[Output]], options: SearchOptions) -> None:
        best = [outputs[0] for outputs in found]
        self._outputs += len(best)
        self._truncated += sum(output.truncated for output in best)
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
        """Say how many outputs were cut since the last report."""
        if self._truncated:
            logger.warning(
                f"{self._truncated} of {self._outputs} outputs were truncated at {self._limit}. "
                "Raise the limit, unless the model is repeating itself."
            )
        self._outputs = self._truncated = 0
