"""Scores of a model's texts against their references."""

from typing import Any, Dict, Optional, Sequence

from allennlp_t5heads.metrics.measures import Example, perplexity_of
from allennlp_t5heads.metrics.scorer import RunningMean, Scorer

__all__ = ["Example", "RunningMean", "Scorer", "perplexity_of"]


class TextMetrics(Scorer):
    def __call__(self, predictions: Any, references: Any, parts: Optional[Sequence] = None) -> None:
        rows = zip(predictions, references, parts or [None] * len(references))
        self.add([Example("", texts, text, part=part) for text, texts, part in rows])

    def get_metric(self, reset: bool = False) -> Dict[str, float]:
        scores = super().get_metric(reset)
        return {name: score for name, score in scores.items() if not name.endswith("perplexity")}
