"""T5-family models for AllenNLP, with an explicit `attention_head_size`."""

# ruff: noqa: F401, I001 (these imports register classes, and the patches must come first)
from allennlp_t5heads import patches
from allennlp_t5heads.training import checkpointer
from allennlp_t5heads import commands, stock_model
from allennlp_t5heads.attention import multi_head
from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.data import interleaving
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.t5_module import T5HeadsModule
from allennlp_t5heads.t5_module import TransformerModule
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.training import clock, optimizer, trainer
from allennlp_t5heads.checkpoints import read_checkpoint, write_archive, write_folder
from allennlp_t5heads.notebook import train
from allennlp_t5heads.surgery import Examples, prune_heads, rank_heads, resize_heads
