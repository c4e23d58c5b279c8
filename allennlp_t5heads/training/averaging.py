"""The element-wise mean of a run's checkpoints."""

import logging
from pathlib import Path
from typing import Dict, List, Mapping, Sequence

import torch
from torch import Tensor

from allennlp_t5heads.checkpoints import Checkpoint, open_source
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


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


def average_checkpoints(folder: PathLike, files: Sequence[Path]) -> Checkpoint:
    """The run's model with the mean of the weights in `files`, which are read one at a time."""
    weights, others = Mean(), Mean()
    with open_source(folder) as run:
        for file in files:
            checkpoint = run.read(file)
            weights.add(checkpoint.weights, file)
            others.add(checkpoint.other_weights, file)
    return checkpoint.replace(weights=weights.result(), other_weights=others.result())


class Mean:
    """Sums state dicts in float64. Integer tensors, such as counters, keep their last value."""

    def __init__(self) -> None:
        self._totals: Dict[str, Tensor] = {}
        self._files: List[Path] = []

    def add(self, state: Mapping[str, Tensor], file: Path) -> None:
        for name in sorted({*self._totals, *state}) if self._files else ():
            here = list(state[name].shape) if name in state else "missing"
            there = list(self._totals[name].shape) if name in self._totals else "missing"
            if here != there:
                raise InputError(
                    f"{name} is {here} in {file} but {there} in {self._files[0]}. "
                    "Only checkpoints of one run can be averaged."
                )
        self._files.append(file)
        for name, tensor in state.items():
            if not tensor.is_floating_point():
                self._totals[name] = tensor
            elif name in self._totals:
                self._totals[name] += tensor
            else:
                self._totals[name] = tensor.to(torch.float64, copy=True)

    def result(self) -> Dict[str, Tensor]:
        """The means in float32. Each sum is freed as its mean is made."""
        for name, total in self._totals.items():
            if total.is_floating_point():
                self._totals[name] = total.div_(len(self._files)).float()
        return self._totals
