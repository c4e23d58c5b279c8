"""Has AllenNLP write our archives and open any as we do, also in `Predictor.from_path`."""

import os
from typing import Any, Callable

from allennlp.models.archival import Archive

from allennlp_t5heads.checkpoints import archive_run, open_model
from allennlp_t5heads.commands.ownership import is_our_model
from allennlp_t5heads.files import PathLike


def archive_model(stock: Callable, serialization_dir: PathLike, **kwargs: Any) -> str:
    if is_our_model(str(serialization_dir)):
        return str(archive_run(serialization_dir))
    return stock(serialization_dir, **kwargs)


def load_archive(stock: Callable, archive_file: PathLike, *args: Any, **kwargs: Any) -> Archive:
    if os.path.exists(os.path.expanduser(archive_file)) or "://" in str(archive_file):
        return open_model(archive_file, *args, **{**kwargs, "any_model": True})
    return stock(archive_file, *args, **kwargs)
