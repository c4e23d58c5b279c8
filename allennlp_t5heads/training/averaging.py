"""The element-wise mean of a run's checkpoints."""

import logging
from functools import partial
from pathlib import Path
from typing import List, Mapping, Sequence

import torch
from torch import Tensor

from allennlp_t5heads.checkpoints import Checkpoint, open_source
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.layers.lazy import LazyTensor, LazyWeights, entries_of
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def choose_checkpoints(folder: PathLike, count: int, from_best: bool) -> List[Path]:
    run = RunFolder(folder)
    if not run.folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that `allennlp train -s` wrote.")
    if not run.points():
        raise InputError(
            f"{folder} holds no checkpoints such as model_state_e1_b0.th. Give the folder of a "
            "run that has saved one."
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
    """The run's model with the mean of the weights in `files`, each taken as it is read."""
    with open_source(folder) as run:
        saved = {file: run.read(file) for file in files}
    weights = mean_of({file: own.weights for file, own in saved.items()})
    others = mean_of({file: own.other_weights for file, own in saved.items()})
    return saved[files[-1]].replace(weights=weights, other_weights=dict(others))


def mean_of(states: Mapping[Path, Mapping[str, Tensor]]) -> LazyWeights:
    """Integer tensors, such as counters, keep their last value."""
    entries = {file: entries_of(state) for file, state in states.items()}
    (first_file, first), *_ = entries.items()
    for file, own in entries.items():
        for name in sorted({*first, *own}):
            here, there = (list(e[name].shape) if name in e else "missing" for e in (own, first))
            if here != there:
                raise InputError(
                    f"{name} is {here} in {file} but {there} in {first_file}. "
                    "Only checkpoints of one run can be averaged."
                )
    means = {}
    for name in first:
        terms = [own[name] for own in entries.values()]
        mean = LazyTensor(terms[0].shape, torch.float32, partial(_mean, terms))
        means[name] = mean if terms[0].dtype.is_floating_point else terms[-1]
    return LazyWeights(means)


def _mean(terms: List[LazyTensor]) -> Tensor:
    """Summed in float64, a few rows at a time."""
    first, *others = (term.blocks() if term.dim() else iter([term.read()]) for term in terms)
    mean, done = torch.empty(terms[0].shape), 0
    for block in first:
        total = block.to(torch.float64, copy=True)
        for blocks in others:
            total += next(blocks)
        mean.view(-1)[done : done + total.numel()] = total.div_(len(terms)).flatten()
        done += total.numel()
    return mean
