"""From a model's name to one `Checkpoint`, and from that to an archive or a transformers folder."""

# ruff: noqa: F401
from allennlp_t5heads.checkpoints.archive import write_archive
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.export import write_adapter, write_folder
from allennlp_t5heads.checkpoints.opening import (
    archive_run,
    open_model,
    open_source,
    read_checkpoint,
    read_task,
    tokenizer_and_task,
)
