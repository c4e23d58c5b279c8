"""The files of a run folder, under AllenNLP's names: checkpoints, and each epoch's metrics."""

import json
import math
import re
import zipfile
from itertools import takewhile
from pathlib import Path
from typing import Any, Dict, Iterable, List, NamedTuple, Optional

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

# The kinds of file in a checkpoint. Each process draws its own dropout, so it has its own third.
WEIGHTS = "model_state"
TRAINING_STATE = "training_state"
RANDOM_STATE = "random_state_w{rank}"


class Point(NamedTuple):
    """A moment in training. The end of the first epoch is (1, 0)."""

    epochs: int
    batches: int


class RunFolder:
    """In sharded training, each process's files have a `suffix` such as "_w0"."""

    def __init__(self, folder: PathLike, suffix: str = "") -> None:
        self.folder = Path(folder)
        self.suffix = suffix
        # Without this record, checkpoints on both sides of a deleted one would look consecutive.
        self._deleted = self.folder / f"deleted_checkpoints{suffix}.txt"

    def path(self, point: Point, kind: str = WEIGHTS) -> Path:
        return self.folder / f"{kind}_e{point.epochs}_b{point.batches}{self.suffix}.th"

    def points(self, kind: str = WEIGHTS) -> List[Point]:
        """The points that have a file of this kind, oldest first."""
        return self._parse((file.name for file in self.folder.iterdir()), kind)

    def whole_checkpoints(self, rank: int) -> List[Point]:
        """The points that this process can resume from: all three files are there, to the end."""
        kinds = (WEIGHTS, TRAINING_STATE, RANDOM_STATE.format(rank=rank))
        # torch writes zip files, whose index comes last.
        return [p for p in self.points() if all(zipfile.is_zipfile(self.path(p, k)) for k in kinds)]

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

    def _epochs_saved(self) -> int:
        # An epoch's metrics are written before its checkpoint, so later ones may be cut off.
        return max(self.points(), default=Point(0, 0)).epochs

    def _ever_saved(self) -> List[Point]:
        names = self._deleted.read_text(encoding="utf-8").split() if self._deleted.exists() else []
        return sorted({*self.points(), *self._parse(names, WEIGHTS)})

    def _until_a_gap(self, points: List[Point]) -> List[Point]:
        return list(takewhile(lambda point: self.path(point).exists(), points))

    def _parse(self, names: Iterable[str], kind: str) -> List[Point]:
        pattern = re.compile(rf"{kind}_e(\d+)_b(\d+){self.suffix}\.th")
        matches = filter(None, map(pattern.fullmatch, names))
        return sorted(Point(int(match[1]), int(match[2])) for match in matches)
