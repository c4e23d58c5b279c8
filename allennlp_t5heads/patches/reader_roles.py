"""Tells our reader whether it reads for training or for scoring, which AllenNLP does not.

Parts are mixed and spans redrawn in training only, and rows are grouped in scoring only.
"""

from typing import Any, Callable


def _is_ours(reader: Any) -> bool:
    return hasattr(reader, "for_evaluation")


def build_training(stock: Callable, cls: type, *args: Any, **keys: Any) -> Any:
    """Data that is checked here is not checked again by each loader worker in each epoch."""
    reader: Any = keys.get("dataset_reader")
    data, learnt = keys.get("train_data_path"), {}
    scoring = keys.get("validation_dataset_reader") or reader
    if _is_ours(reader):
        keys["dataset_reader"] = reader = reader.with_parts_of(data)
        learnt = reader.learn_task(data)
    if _is_ours(scoring):
        scoring = scoring.with_parts_of(data).knowing(learnt).for_evaluation()
        for path in filter(None, map(keys.get, ("validation_data_path", "test_data_path"))):
            scoring.summarize(path)
        keys["validation_dataset_reader"] = scoring
    return stock(cls, *args, **keys)
