"""From a model's name to one `Checkpoint`, and from that to an archive or a transformers folder."""

from allennlp_t5heads.checkpoints.archive import write_archive
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.export import write_folder
from allennlp_t5heads.checkpoints.source import Source, open_source, read_checkpoint

__all__ = [
    "Checkpoint",
    "Source",
    "open_source",
    "read_checkpoint",
    "write_archive",
    "write_folder",
]
