"""Has AllenNLP write and open our archives as we do, also in `Predictor.from_path`."""

import os
from typing import Any

from allennlp import models
from allennlp.commands import train
from allennlp.models import archival
from allennlp.predictors import predictor

from allennlp_t5heads.checkpoints import archive_run, open_model
from allennlp_t5heads.commands.ownership import is_our_model
from allennlp_t5heads.files import PathLike

_stock_load_archive = archival.load_archive


def _archive_model(serialization_dir: PathLike, **kwargs: Any) -> str:
    if is_our_model(str(serialization_dir)):
        return str(archive_run(serialization_dir))
    return archival.archive_model(serialization_dir, **kwargs)


def _load_archive(archive_file: PathLike, *args: Any, **kwargs: Any) -> archival.Archive:
    is_ours = os.path.isfile(archive_file) and is_our_model(str(archive_file))
    return (open_model if is_ours else _stock_load_archive)(archive_file, *args, **kwargs)


train.archive_model = _archive_model
archival.load_archive = models.load_archive = predictor.load_archive = _load_archive
