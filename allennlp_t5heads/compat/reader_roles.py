"""Tells our reader whether it reads for training or for scoring, which AllenNLP does not.

Parts are mixed and spans redrawn in training only, and rows are grouped in scoring only.
"""

from functools import wraps
from typing import Any

from allennlp.commands.train import TrainModel
from allennlp.models import archival

_build_training = TrainModel.from_partial_objects.__func__  # type: ignore[attr-defined]
_load_readers = archival._load_dataset_readers


def _in_role(reader: Any, role: str, *data_paths: Any) -> Any:
    if not hasattr(reader, "for_evaluation"):
        return reader
    reader = getattr(reader, role)()
    # Checked here, the data is not checked again by each loader worker in each epoch.
    for path in data_paths:
        if path is not None:
            reader.summarize(path)
    return reader


@wraps(_build_training)
def _build_with_roles(cls: type, *args: Any, **keys: Any) -> TrainModel:
    if "dataset_reader" in keys:
        reader, scoring = keys["dataset_reader"], keys.get("validation_dataset_reader")
        scored = keys.get("validation_data_path"), keys.get("test_data_path")
        keys["dataset_reader"] = _in_role(reader, "for_training", keys["train_data_path"])
        keys["validation_dataset_reader"] = _in_role(scoring or reader, "for_evaluation", *scored)
    return _build_training(cls, *args, **keys)


def _load_with_roles(*args: Any) -> Any:
    reader, scoring = _load_readers(*args)
    return reader, _in_role(scoring, "for_evaluation")


def repair() -> None:
    TrainModel.from_partial_objects = classmethod(_build_with_roles)  # type: ignore[assignment]
    archival._load_dataset_readers = _load_with_roles
