"""Ranking, pruning, resizing and shrinking a trained model. docs/surgery.md has the methods."""

from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import Head
from allennlp_t5heads.surgery.pruning import prune_heads, rank_heads
from allennlp_t5heads.surgery.resizing import resize_heads
from allennlp_t5heads.surgery.thinning import resize_layers

__all__ = ["Examples", "Head", "prune_heads", "rank_heads", "resize_heads", "resize_layers"]
