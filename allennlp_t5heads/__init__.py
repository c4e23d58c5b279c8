"""T5-family models for AllenNLP, with an explicit `attention_head_size`."""

# ruff: noqa: F401, I001 (these imports register classes, and the repairs must come first)
from allennlp_t5heads import compat
from allennlp_t5heads.training import checkpointer, schedule
from allennlp_t5heads.checkpoints import assembly
from allennlp_t5heads.data import reader
