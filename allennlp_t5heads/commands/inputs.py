"""What a command reads, so that none of its outputs takes that place."""

from contextlib import suppress
from typing import Any, List, Mapping, Optional, Sequence

from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.stored_config import as_block
from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import user_path
from allennlp_t5heads.task import READERS

Keys = Optional[Mapping[str, Any]]


def inputs_of(model: str, *data_paths: Any, reader: Keys = None) -> List[str]:
    """A model with its bases, and the data as its readers find it, with the keys of `reader`."""
    inputs, config = [model], {}
    # Opening it will say what is wrong, and a model on the hub has no base on this machine.
    with suppress(InputError):
        if user_path(model).exists():
            with open_source(model, with_weights=False) as source:
                inputs, config = source.inputs, source.config
    return [*inputs, *data_files(config, data_paths, reader)]


def data_files(config: Mapping[str, Any], paths: Sequence[Any], reader: Keys = None) -> List[str]:
    """Each path as it was given, and the files that any of the config's readers takes it for."""
    blocks = [{**as_block(config.get(key)), **(reader or {})} for key in READERS]
    found = [file for path in paths for keys in blocks for file in files_of(path, keys)]
    return [*(path for path in paths if isinstance(path, str)), *found]
