"""Starting a run, or going on with one, in a folder that no other run is using."""

import hashlib
import logging
import math
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Dict, Iterator, Mapping, Optional

from allennlp.commands.train import train_model
from allennlp.common import Params
from allennlp.common.util import SigTermReceived
from allennlp.data.vocabulary import NAMESPACE_PADDING_FILE
from allennlp.training.util import make_vocab_from_params

from allennlp_t5heads.checkpoints.opening import read_task
from allennlp_t5heads.checkpoints.stored_config import as_block
from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, write_json, write_whole
from allennlp_t5heads.training.replacing import drop_if_superseded, replacing
from allennlp_t5heads.training.run_folder import RunFolder
from allennlp_t5heads.training.sharding import check_sharding
from allennlp_t5heads.training.stopping import signals_passed_on

logger = logging.getLogger(__name__)

# The beginnings of the keys that may change, because they leave the past as it was.
_MAY_CHANGE = tuple(
    "trainer.num_epochs trainer.patience trainer.checkpointer. test_data_path evaluate_on_test "
    "include_in_archive distributed.primary_".split()
)
# What a kill leaves of the run's own files. Other commands may be writing in the folder too.
_LEFTOVERS = """.partial-*.th-* .partial-model.tar.gz-* .partial-curves.* .partial-replaced-*
    vocabulary/.partial-*"""


def train_run(
    config: Params,
    folder: PathLike,
    recover: bool = False,
    force: bool = False,
    files: Optional[Mapping[str, bytes]] = None,
    **flags: Any,
) -> None:
    """AllenNLP's `train_model`, which takes the other `flags`. `files` are put in the folder."""
    run = RunFolder(folder)
    if recover and force:
        raise InputError("--recover keeps a run and --force deletes it. Give only one of them.")
    if recover and not (run.folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json, so there is nothing to recover.")
    check_sharding(config.params)
    emptied = replacing(run.folder, bool(flags.get("dry_run"))) if force else nullcontext()
    with run.locked(), emptied:
        _inherit_max_steps(config.params, run.read_json("config.json") if recover else None)
        if not recover:
            _refuse_to_lose_task(config.params)
            if not force:
                run.require_empty()
        elif not _can_go_on(run, config.params):
            logger.info("This run has already finished.")
            return
        for name, content in (files or {}).items():
            path = run.folder / name
            if not path.exists():
                write_whole(path, content)
            elif path.read_bytes() != content:
                raise InputError(f"This run began with other data, in {path}. Start a new one.")
        _check_data(run, config.params)
        file, old_points = run.folder / "config.json", run.points()
        old_config = file.read_bytes() if recover else b""
        write_json(file, config.params)
        try:
            _train_in_ready_folder(config, run.folder, flags)
        except Exception as error:
            if recover and run.points() == old_points and not isinstance(error, SigTermReceived):
                write_whole(file, old_config)
            raise
        if recover and flags.get("dry_run"):
            write_whole(file, old_config)
        drop_if_superseded(run.folder)  # A recovered run may have begun with --force.


def _inherit_max_steps(config: Dict[str, Any], earlier: Optional[Dict[str, Any]]) -> None:
    """A null stands for the target limit of the starting model, which jsonnet cannot read."""
    model = config.get("model") or {}
    block = model.get("beam_search") or {}
    if block.get("max_steps", 0) is None and "model_name" in model:
        if earlier is not None:
            block["max_steps"] = (earlier["model"].get("beam_search") or {}).get("max_steps")
        else:
            task = read_task(model["model_name"])
            limits = [task.part(name).target_max_tokens or 0 for name in (None, *task.parts)]
            block["max_steps"] = max(limits) or None


def _refuse_to_lose_task(config: Dict[str, Any]) -> None:
    """The reader takes the task from its own `model_name`, which may be only the model's base."""
    model, reader = (as_block(config.get(key)) for key in ("model", "dataset_reader"))
    names = model.get("archive_file") or model.get("model_name"), reader.get("model_name")
    if all(names) and names[0] != names[1] and model.get("load_weights", True):
        try:
            own, read = (read_task(str(n)).under_config(config).to_json() for n in names)
        except InputError:
            return  # Whatever opens the model will say what is wrong with it.
        for key in ("source_prefix", "source_template", "target_labels", "parts"):
            if own[key] and own[key] != read[key]:
                raise InputError(
                    f"The run would drop the `{key}` of {names[0]}. To keep its task, give "
                    f"dataset_reader.model_name that name too. If not, set dataset_reader.{key}."
                )


def _train_in_ready_folder(config: Params, folder: Path, flags: Dict[str, Any]) -> None:
    """Only in recovery does AllenNLP accept a folder that holds a file, such as our lock."""
    is_distributed, vocabulary = config.params.get("distributed"), folder / "vocabulary"
    if is_distributed and not (vocabulary / NAMESPACE_PADDING_FILE).exists():
        shutil.rmtree(vocabulary, ignore_errors=True)
        make_vocab_from_params(config.duplicate(), folder, flags.get("dry_run", False))
    with signals_passed_on() if is_distributed else nullcontext():
        train_model(config, str(folder), recover=True, **flags)


def _can_go_on(run: RunFolder, config: Dict[str, Any]) -> bool:
    """False for a finished run whose training states have been deleted."""
    changed = list(_changed_keys(run.read_json("config.json"), config))
    fixed = [key for key in changed if not key.startswith(_MAY_CHANGE)]
    if fixed:
        raise InputError(
            f"This run began with another {', '.join(fixed)}, which cannot change in recovery. "
            f"Give {run.folder / 'config.json'} as the config, or start a new run from its model."
        )
    if not run.has_states():
        if not changed and _has_finished(run, config.get("trainer", {})):
            return False
        run.refuse_to_start_again()
    for leftover in [path for pattern in _LEFTOVERS.split() for path in run.folder.glob(pattern)]:
        shutil.rmtree(leftover)
    return True


def _has_finished(run: RunFolder, trainer: Dict[str, Any]) -> bool:
    """A run that was given more epochs still has the metrics.json of its first end."""
    metrics = run.read_json("metrics.json")
    if "epoch" not in metrics or not (run.folder / "model.tar.gz").exists():
        return False
    waited = metrics["epoch"] - metrics.get("best_epoch", metrics["epoch"])
    is_last = metrics["epoch"] == trainer.get("num_epochs", 20) - 1
    return is_last or waited >= (trainer.get("patience") or math.inf)


def _changed_keys(old: Any, new: Any, *path: str) -> Iterator[str]:
    if path == ("trainer", "checkpointer") and old is None and new:
        old = {}  # The run had the default one.
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted({*old, *new}):
            yield from _changed_keys(old.get(key), new.get(key), *path, key)
    elif old != new:
        yield ".".join(path)


def _check_data(run: RunFolder, config: Dict[str, Any]) -> None:
    """Recovery skips batches by count, so it needs the files that the run began with."""
    record = run.folder / "data_digests.json"
    digests = {role: _digests(config, role) for role in ("train", "validation")}
    recorded = run.read_json(record.name) if run.points() else {}
    if not recorded:
        return write_json(record, digests)
    train, validation = (
        ", ".join(sorted(dict(files.items() ^ recorded[role].items())))
        for role, files in digests.items()
    )
    if train:
        raise InputError(
            f"The training data has changed since this run began ({train}), so recovery would "
            "skip the wrong batches. Put the old data back, or start a new run. To go on "
            f"regardless, delete {record}."
        )
    if validation:
        logger.warning("%s has changed, so earlier scores do not compare with later.", validation)


def _digests(config: Dict[str, Any], role: str) -> Dict[str, str]:
    reader = config.get(f"{role}_dataset_reader") or config.get("dataset_reader")
    digests = {}
    for path in files_of(config.get(f"{role}_data_path"), reader):
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        digests[str(path)] = digest.hexdigest()
    return digests
