"""What a command reads, so that none of its outputs takes that place."""

import re
from contextlib import suppress
from typing import Any, List, Mapping, Optional, Sequence

from allennlp.common import Params

from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.stored_config import as_block
from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import user_path
from allennlp_t5heads.task import READERS

Keys = Optional[Mapping[str, Any]]

_NAMES_A_FILE = re.compile("path|file|directory|model_name")
_NAMES_A_MODEL = ("model.model_name", "model.archive_file")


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
    """The files that any of the config's readers takes each path for, or else the path itself."""
    blocks = [{}, *({**as_block(config.get(key)), **(reader or {})} for key in READERS)]
    files = []
    for path in paths:
        found = [file for keys in blocks for file in files_of(path, keys)]
        files += [path] if isinstance(path, str) and not found else found
    return files


def files_named(params: Params) -> List[str]:
    """All that a config reads."""
    named = {key: name for key, name in params.as_flat_dict().items() if _NAMES_A_FILE.search(key)}
    models = [named[key] for key in _NAMES_A_MODEL if isinstance(named.get(key), str)]
    bases = [file for model in models for file in inputs_of(model)]
    return [*data_files(params.params, list(named.values())), *bases]
