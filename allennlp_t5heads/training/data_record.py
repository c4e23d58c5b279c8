"""Digests of a run's data. Recovery skips batches by count, so it needs the same files."""

import hashlib
import json
import logging
import os
from typing import Any, Dict

from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_file
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20


def check_data_is_unchanged(run: RunFolder, writes: bool) -> None:
    """Compare the data with the run's record, or start a record if there is nothing to resume."""
    config, record = run.read_json("config.json"), run.folder / "data_digests.json"
    reader = config.get("dataset_reader")
    digests = {
        "train": _digests(config.get("train_data_path"), reader),
        "validation": _digests(
            config.get("validation_data_path"), config.get("validation_dataset_reader") or reader
        ),
    }
    recorded = run.read_json(record.name) if run.points() else {}
    if not recorded:
        if writes:
            with new_file(record, force=True) as path:
                path.write_text(json.dumps(digests, indent=2), encoding="utf-8")
        return
    changed = {
        role: sorted({name for name, _ in set(files.items()) ^ set(recorded[role].items())})
        for role, files in digests.items()
    }
    if changed["train"]:
        raise InputError(
            f"The training data has changed since this run began ({', '.join(changed['train'])}), "
            "so recovery would skip the wrong batches. Put the old data back, or start a new run. "
            f"To go on regardless, delete {record}."
        )
    if changed["validation"]:
        logger.warning(
            "The validation data has changed since this run began (%s), so scores from before "
            "and after this point cannot be compared.",
            ", ".join(changed["validation"]),
        )


def _digests(data_path: Any, reader: Any) -> Dict[str, str]:
    files = files_of(data_path, reader or {}) if data_path else []
    return {str(file): _digest(file) for file in files if os.path.isfile(file)}


def _digest(path: PathLike) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
