"""What the user should hear about generated text."""

import logging
from typing import AbstractSet, Sequence

from allennlp_t5heads.decoding.beams import Hypothesis

logger = logging.getLogger(__name__)


class OutputNotices:
    """Counts outputs that were cut short, and notices a model that only knows span corruption."""

    def __init__(self, hidden_sentinels: AbstractSet[int]) -> None:
        self._sentinels = hidden_sentinels
        self._outputs = self._truncated = self._max_steps = 0

    def observe(self, hypotheses: Sequence[Hypothesis], max_steps: int) -> None:
        self._outputs += len(hypotheses)
        self._truncated += sum(hypothesis.truncated for hypothesis in hypotheses)
        self._max_steps = max_steps
        if not all(self._sentinels.isdisjoint(hypothesis.tokens) for hypothesis in hypotheses):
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
                "%d of %d outputs were truncated at max_steps (%d tokens). Raise max_steps, "
                "unless the model is repeating itself.",
                self._truncated,
                self._outputs,
                self._max_steps,
            )
        self._outputs = self._truncated = 0
