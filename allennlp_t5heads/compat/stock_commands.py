"""Small changes to AllenNLP's own commands: a quiet start, UTF-8 text, and quick archives."""

import json
import os
import tarfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from allennlp.commands import train
from allennlp.common import plugins, util
from allennlp.evaluation.serializers import serializers
from allennlp.models import archival


def _import_without_downloads(package_name: str, **kwargs: Any) -> None:
    """allennlp-models fetches NLTK data for NarrativeQA on import, with no time limit."""
    with mock.patch("nltk.download"):
        util.import_module_and_submodules(package_name, **kwargs)


def _archive_model(serialization_dir: str, **kwargs: Any) -> str:
    """Archive our runs under a temporary name, in a gzip file that only stores.

    Trained weights hardly compress, and trying slows both the save and every load.
    """
    run = Path(serialization_dir)
    if not (run / "vocabulary" / ".t5heads").is_dir():
        return archival.archive_model(serialization_dir, **kwargs)
    storing = SimpleNamespace(open=partial(tarfile.open, compresslevel=0))
    with mock.patch.object(archival, "tarfile", storing):
        written = archival.archive_model(run, archive_path=run / "model.tar.gz.partial", **kwargs)
    os.replace(written, run / "model.tar.gz")
    return str(run / "model.tar.gz")


def repair() -> None:
    """Put the replacements in place."""
    plugins.import_module_and_submodules = _import_without_downloads
    train.archive_model = _archive_model
    serializers.json = SimpleNamespace(dumps=partial(json.dumps, ensure_ascii=False))
