"""`allennlp_t5heads.train`: the shipped config and `allennlp train`'s run, from Python."""

import argparse
import inspect
import io
import json
import logging
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Tuple

from allennlp.common import Params

from allennlp_t5heads.commands.configs import shipped_folder
from allennlp_t5heads.commands.stock.config import checked_config
from allennlp_t5heads.compat.devices import chosen_device
from allennlp_t5heads.data.frames import frame_rows, is_dataset, is_frame, plain_fields
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, user_path
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.training.launch import train_run

_LIMITS = {"source_max_tokens", "target_max_tokens"}  # The config's function takes these itself.
_READER_KEYS = inspect.signature(T5HeadsReader).parameters.keys() - _LIMITS
_FIELD_KEYS = {"source_field", "target_field", "source_template"}


def train(
    model: PathLike,
    train: Any,
    dev: Any,
    folder: PathLike,
    overrides: Optional[Dict[str, Any]] = None,
    recover: bool = False,
    force: bool = False,
    **arguments: Any,
) -> T5HeadsPredictor:
    """Fine-tune `model` in the run folder `folder`, and return the best epoch's predictor.

    `train` and `dev` are (source, target) pairs, records, a DataFrame, a Dataset or a path.
    `arguments` are those of t5heads.libsonnet, and the reader's keys. `overrides` are as for -o.
    """
    reader = {key: arguments.pop(key) for key in list(arguments) if key in _READER_KEYS}
    folder, files, stored = user_path(folder), {}, {}
    for name, data, key in ("train", train, "train"), ("dev", dev, "validation"):
        is_path = data is None or isinstance(data, (str, os.PathLike))
        is_path |= type(data) is dict and all(isinstance(p, (str, Path)) for p in data.values())
        arguments[name] = data if is_path else None
        if not is_path:
            suffix, content, columns = _as_file(name, data)
            files[name + suffix] = content
            stored[f"{key}_data_path"] = os.path.abspath(Path(folder, name + suffix))
            if not reader.keys() & _FIELD_KEYS and not {"source", "target"} >= set(columns):
                reader.update(plain_fields(columns))
    with logging_as_it_was():
        config = _config({"model": model, **arguments}, reader, overrides or {}, folder, force)
        config.params.update(stored)
        keys = config.as_flat_dict()  # Training uses the config up.
        train_run(config, folder, recover, force, files=files)
    device, *_ = keys.get("distributed.cuda_devices") or [keys.get("trainer.cuda_device")]
    return T5HeadsPredictor.load(Path(folder, "model.tar.gz"), cuda_device=chosen_device(device))


def _as_file(name: str, data: Any) -> Tuple[str, bytes, List[str]]:
    """Its extension, its content and its columns. Only Parquet keeps the names of classes."""
    if is_dataset(data):
        content = io.BytesIO()
        data.to_parquet(content)
        return ".parquet", content.getvalue(), data.column_names
    records = []
    for index, row in enumerate(frame_rows(data) if is_frame(data) else data):
        if isinstance(row, (list, tuple)) and len(row) == 2:
            row = {"source": row[0], "target": row[1]}
        if not isinstance(row, dict):
            raise InputError(
                f"{name}[{index}] is {row!r:.80}. Give (source, target) pairs, dictionaries, a "
                "DataFrame, a Dataset or a path."
            )
        records.append(row)
    lines = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in records)
    return ".jsonl", lines.encode(errors="backslashreplace"), list(records[0] if records else ())


def _config(
    arguments: Dict[str, Any], reader: Dict[str, Any], overrides: Any, folder: PathLike, force: bool
) -> Params:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=os.fspath)

    library = literal(shipped_folder() / "t5heads.libsonnet")
    call = ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "train.jsonnet")
        text = f"(import {library})({call}) + {{dataset_reader+: {literal(reader)}}}"
        path.write_text(text, encoding="utf-8")
        keys = {"overrides": literal(overrides), "serialization_dir": folder, "force": force}
        return checked_config(argparse.Namespace(param_path=str(path), **keys))


@contextmanager
def logging_as_it_was() -> Iterator[None]:
    """AllenNLP takes over the process's logs, and would go on writing them into the run's."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.handlers = handlers
        root.setLevel(level)
