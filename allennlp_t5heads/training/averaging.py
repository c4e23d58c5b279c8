"""The element-wise mean of a run's checkpoints, as an archive."""

import json
import logging
import pickle
from pathlib import Path
from typing import Dict, List, Mapping, Optional, Sequence

import torch
from allennlp.common.meta import META_NAME
from allennlp.models.archival import CONFIG_NAME
from torch import Tensor

from allennlp_t5heads.checkpoints.archive import pack
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_file
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def average_run(
    folder: PathLike, archive: PathLike, count: int, from_best: bool = False, force: bool = False
) -> List[Path]:
    """Archive the mean of the last `count` checkpoints, or of those from the best. Return them."""
    folder = Path(folder)
    files = choose_checkpoints(folder, count, from_best)
    for needed in (folder / CONFIG_NAME, folder / "vocabulary"):
        if not needed.exists():
            raise InputError(f"{needed} is missing. Give the folder that `allennlp train` wrote.")
    config = json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8"))
    patterns = [CONFIG_NAME, META_NAME, "vocabulary", *(config.get("include_in_archive") or [])]
    with new_file(archive, force) as file:
        weights = file.with_name(file.name + ".th")
        torch.save(average_weights(files), weights)
        pack(file, folder, patterns, weights)
    return files


def choose_checkpoints(folder: PathLike, count: int, from_best: bool) -> List[Path]:
    run = RunFolder(folder)
    if not run.folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that `allennlp train -s` wrote.")
    if not run.points():
        raise InputError(
            f"{folder} holds no checkpoints such as model_state_e1_b0.th. Give the folder of a "
            "run that has saved one; those of sharded training cannot be averaged."
        )
    points = run.last(count)
    if from_best:
        best = run.best()
        if best is None:
            raise InputError(f"No checkpoint in {folder} was validated. Use --last instead.")
        points = run.starting_at(best, count)
        if not points:
            raise InputError(
                f"The best checkpoint, {run.path(best)}, was not kept. Use --last instead, or "
                'train with "checkpointer": {"type": "t5heads"}, which keeps it.'
            )
    if len(points) < count:
        logger.warning("Only %d of %d consecutive checkpoints are there.", len(points), count)
    return [run.path(point) for point in points]


def average_weights(files: Sequence[Path]) -> Dict[str, Tensor]:
    """Sum in float64, holding one checkpoint at a time. Integers come from the last file."""
    totals: Dict[str, Tensor] = {}
    shapes: Dict[str, List[int]] = {}
    for file in files:
        state = _read(file)
        shapes = shapes or {name: list(tensor.shape) for name, tensor in state.items()}
        _check(state, file, shapes, files[0])
        if not totals:
            owners = _owners(state)
            totals = {n: torch.zeros(shapes[n], dtype=torch.float64) for n in set(owners.values())}
        for name, total in totals.items():
            total += state[name]
    means = {name: total.div_(len(files)).to(state[name].dtype) for name, total in totals.items()}
    return {name: means[owners[name]] if name in owners else state[name] for name in state}


def first_not_finite(state: Mapping[str, Tensor]) -> Optional[str]:
    """The name of a tensor that holds a NaN or an infinity."""
    for name, tensor in state.items():
        # Either one spoils the sum, which unlike isfinite() makes no copy of a large table.
        if tensor.is_floating_point() and not tensor.sum(dtype=torch.float32).isfinite():
            return name
    return None


def _read(file: Path) -> Dict[str, Tensor]:
    try:
        return load_tensors(file, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
        raise InputError(f"{file} is not a whole file of weights. Move it away.") from error


def _owners(state: Mapping[str, Tensor]) -> Dict[str, str]:
    """For each float tensor, the first name it goes by, so that tied weights stay one tensor."""
    first_names: Dict[tuple, str] = {}
    return {
        name: first_names.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), name)
        for name, tensor in state.items()
        if tensor.is_floating_point()
    }


def _check(
    state: Mapping[str, Tensor], file: Path, shapes: Mapping[str, List[int]], first_file: Path
) -> None:
    for name in sorted({*shapes, *state}):
        here = list(state[name].shape) if name in state else "missing"
        there = shapes.get(name, "missing")
        if here != there:
            raise InputError(
                f"{name} is {here} in {file} but {there} in {first_file}. "
                "Only checkpoints of one run can be averaged."
            )
    spoiled = first_not_finite(state)
    if spoiled:
        raise InputError(f"{spoiled} in {file} is not finite. Move that checkpoint away.")
