"""Tells our reader whether it reads for training or for scoring, which AllenNLP does not.

Parts are mixed and spans redrawn in training only, and rows are grouped in scoring only.
"""

from typing import Any, Callable


def _in_role(reader: Any, role: str, *data_paths: Any) -> Any:
    if not hasattr(reader, "for_evaluation"):
        return reader
    reader = getattr(reader, role)()
    # Checked here, the data is not checked again by each loader worker in each epoch.
    for path in data_paths:
        if path is not None:
            reader.summarize(path)
    return reader


def build_training(stock: Callable, cls: type, *args: Any, **keys: Any) -> Any:
    if "dataset_reader" in keys:
        reader, scoring = keys["dataset_reader"], keys.get("validation_dataset_reader")
        scored = keys.get("validation_data_path"), keys.get("test_data_path")
        keys["dataset_reader"] = _in_role(reader, "for_training", keys["train_data_path"])
        keys["validation_dataset_reader"] = _in_role(scoring or reader, "for_evaluation", *scored)
    return stock(cls, *args, **keys)


def load_readers(stock: Callable, *args: Any) -> Any:
    reader, scoring = stock(*args)
    return reader, _in_role(scoring, "for_evaluation")
