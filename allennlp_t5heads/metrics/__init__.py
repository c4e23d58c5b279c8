"""Scores of a model's texts against their references."""

from allennlp_t5heads.metrics.measures import Example, perplexity_of
from allennlp_t5heads.metrics.scorer import RunningMean, Scorer

__all__ = ["Example", "RunningMean", "Scorer", "perplexity_of"]
