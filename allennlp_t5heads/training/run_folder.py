"""The files of a run folder, under AllenNLP's names: checkpoints, and each epoch's metrics."""

import json
import math
import os
import re
import zipfile
from contextlib import contextmanager, suppress
from itertools import takewhile
from multiprocessing.util import register_after_fork
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Optional

import filelock
import torch.distributed as dist
from allennlp.common.util import is_distributed

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, Reads, refuse_to_replace, user_path

# The kinds of file in a checkpoint. Each process draws its own dropout, so it has its own third.
WEIGHTS = "model_state"
TRAINING_STATE = "training_state"
RANDOM_STATE = "random_state_w{rank}"
TRAINING_SHARE = "training_state_w{rank}"  # in sharded training, in place of the second
LOCK = ".run.lock"


class Point(NamedTuple):
    """A moment in training. The end of the first epoch is (1, 0)."""

    epochs: int
    batches: int


class RunFolder:
    def __init__(self, folder: PathLike) -> None:
        self.folder = user_path(folder)
        # Without this record, checkpoints on both sides of a deleted one would look consecutive.
        self._deleted = self.folder / "deleted_checkpoints.txt"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system ends the lock with its process, so the file that a kill leaves is harmless."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock: Any = filelock.FileLock(str(self.folder / LOCK))
        try:
            held = lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"{self.folder} is in use by a run that is still going. Wait for it, stop it, or "
                "give another folder."
            ) from None
        if hasattr(lock, "_lock_file_fd"):  # An old filelock stays held by a loader's workers.
            register_after_fork(lock, lambda it: os.close(it._lock_file_fd) if it.is_locked else 0)
        with held:
            try:
                yield
            finally:
                with suppress(OSError):
                    os.remove(self.folder / LOCK)

    def require_empty(self) -> None:
        if any(entry.name != LOCK for entry in self.folder.iterdir()):
            raise InputError(
                f"{self.folder} already exists and is not empty. Pass --recover to go on with its "
                "run, or --force to delete it."
            )

    def check_before_deleting(self, reads: Reads) -> None:
        """Refuse if it holds an input, or at any depth a run that is still going."""
        for lock in list(self.folder.rglob(LOCK)):
            with RunFolder(lock.parent).locked():
                pass
        refuse_to_replace(self.folder, reads)

    def path(self, point: Point, kind: str = WEIGHTS) -> Path:
        return self.folder / f"{kind}_e{point.epochs}_b{point.batches}.th"

    def points(self, kind: str = WEIGHTS) -> List[Point]:
        """The points that have a file of this kind, oldest first."""
        return self._parse((file.name for file in self.folder.glob("*.th")), kind)

    def resume_point(self) -> Optional[Point]:
        """The newest checkpoint that is whole for every process. They must all ask together."""
        rank = dist.get_rank() if is_distributed() else 0
        everyones = [{point for point in self.points() if self._is_whole(point, rank)}]
        if is_distributed():
            everyones *= dist.get_world_size()
            dist.all_gather_object(everyones, everyones[0])
        return max(set.intersection(*everyones), default=None)

    def has_states(self) -> bool:
        return any(self.folder.glob(f"{TRAINING_STATE}_*.th"))

    def refuse_to_start_again(self) -> None:
        """For a run that has nothing to resume from, but may hold trained weights."""
        has_best = any(self.folder.glob("best*.th")) or (self.folder / "model.tar.gz").exists()
        if has_best or (self.points() and not self.has_states()):
            raise InputError(
                f"{self.folder} holds trained weights, but no whole checkpoint with its "
                f"{TRAINING_STATE} file, so it cannot go on. Start a run in another folder with "
                "this one's model as the base, or replace it with --force."
            )

    def delete_weights(self, point: Point) -> None:
        with self._deleted.open("a", encoding="utf-8") as record:
            print(self.path(point).name, file=record)
        self.path(point).unlink()

    def last(self, count: Optional[int]) -> List[Point]:
        """Up to `count` consecutive checkpoints that end with the newest."""
        return self._until_a_gap(self._ever_saved()[::-1][:count])[::-1]

    def starting_at(self, first: Point, count: int) -> List[Point]:
        """Up to `count` consecutive checkpoints that begin with `first`, if that still exists."""
        return self._until_a_gap([first, *(p for p in self._ever_saved() if p > first)][:count])

    def best(self) -> Optional[Point]:
        """The end of the epoch with the lowest validation perplexity, or None without any."""
        scores = []
        for epochs in range(1, self._epochs_saved() + 1):
            metrics = self.metrics(epochs)
            # The stock `t5` model reports no perplexity, and its loss ranks epochs alike.
            score = metrics.get("validation_perplexity", metrics.get("validation_loss", math.nan))
            if math.isfinite(score):
                scores.append((score, Point(epochs, 0)))
        return min(scores)[1] if scores else None

    def metrics_file(self, epochs: int) -> Path:
        """For the scores after this many epochs. AllenNLP's names count from 0."""
        name = f"metrics_epoch_{epochs - 1}.json" if epochs else "metrics_before_training.json"
        return self.folder / name

    def metrics(self, epochs: int) -> Dict[str, Any]:
        return self.read_json(self.metrics_file(epochs).name)

    def last_metrics(self) -> Dict[str, Any]:
        return self.metrics(self._epochs_saved())

    def read_json(self, name: str) -> Dict[str, Any]:
        """Empty if the file is absent."""
        file = self.folder / name
        try:
            return json.loads(file.read_bytes()) if file.exists() else {}
        except ValueError as error:
            raise InputError(f"{file} is damaged ({error}). Delete it to skip it.") from None

    def _is_whole(self, point: Point, rank: int) -> bool:
        def own(kind: str) -> List[str]:
            is_used = any(self.folder.glob(self.path(point, kind.format(rank="*")).name))
            return [kind.format(rank=rank)] if is_used else []

        # AllenNLP's own checkpointer saves no generators.
        kinds = [WEIGHTS, *(own(TRAINING_SHARE) or [TRAINING_STATE]), *own(RANDOM_STATE)]
        # torch writes zip files, whose index comes last.
        return all(zipfile.is_zipfile(self.path(point, kind)) for kind in kinds)

    def _epochs_saved(self) -> int:
        # An epoch's metrics are written before its checkpoint, so later ones may be cut off.
        return max(self.points(), default=Point(0, 0)).epochs

    def _ever_saved(self) -> List[Point]:
        names = self._deleted.read_text(encoding="utf-8").split() if self._deleted.exists() else []
        return sorted({*self.points(), *self._parse(names, WEIGHTS)})

    def _until_a_gap(self, points: List[Point]) -> List[Point]:
        return list(takewhile(lambda point: self.path(point).exists(), points))

    def _parse(self, names: Iterable[str], kind: str) -> List[Point]:
        pattern = re.compile(rf"{kind}_e(\d+)_b(\d+)\.th")
        matches = filter(None, map(pattern.fullmatch, names))
        return sorted(Point(int(match[1]), int(match[2])) for match in matches)
