"""The checkpoints in a run folder, and which of them each mode of averaging takes."""

import json
import math
import re
from itertools import takewhile
from pathlib import Path
from typing import Iterable, List, NamedTuple, Optional

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike

WEIGHTS = "model_state"


class Point(NamedTuple):
    """A moment in training. The end of the first epoch is (1, 0)."""

    epochs: int
    batches: int


class RunFolder:
    """Reads AllenNLP's file names. In sharded training each process has a `suffix`, as "_w0"."""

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

    def delete_weights(self, point: Point) -> None:
        with self._deleted.open("a", encoding="utf-8") as record:
            print(self.path(point).name, file=record)
        self.path(point).unlink()

    def last(self, count: Optional[int]) -> List[Point]:
        """Up to `count` consecutive checkpoints that end with the newest."""
        return self._unbroken(self._history()[::-1][:count])[::-1]

    def starting_at(self, first: Point, count: int) -> List[Point]:
        """Up to `count` consecutive checkpoints that begin with `first`, if that still exists."""
        return self._unbroken([first, *(p for p in self._history() if p > first)][:count])

    def best(self) -> Optional[Point]:
        """The end of the epoch with the lowest validation perplexity, or None without any."""
        scores = []
        # An epoch's metrics are written before its checkpoint, so later ones may be cut off.
        for epoch in range(max(self.points(), default=Point(0, 0)).epochs):
            score = self._validation_score(epoch)
            if math.isfinite(score):
                scores.append((score, Point(epoch + 1, 0)))
        return min(scores)[1] if scores else None

    def _validation_score(self, epoch: int) -> float:
        file = self.folder / f"metrics_epoch_{epoch}.json"
        try:
            metrics = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
        except ValueError as error:
            raise InputError(f"{file} is damaged ({error}). Delete it to skip it.") from None
        # The stock `t5` model reports no perplexity, and its loss ranks epochs alike.
        return metrics.get("validation_perplexity", metrics.get("validation_loss", math.nan))

    def _history(self) -> List[Point]:
        names = self._deleted.read_text(encoding="utf-8").split() if self._deleted.exists() else []
        return sorted({*self.points(), *self._parse(names, WEIGHTS)})

    def _unbroken(self, points: List[Point]) -> List[Point]:
        return list(takewhile(lambda point: self.path(point).exists(), points))

    def _parse(self, names: Iterable[str], kind: str) -> List[Point]:
        pattern = re.compile(rf"{kind}_e(\d+)_b(\d+){self.suffix}\.th")
        matches = filter(None, map(pattern.fullmatch, names))
        return sorted(Point(int(match[1]), int(match[2])) for match in matches)


def refuse_distributed_testing(folder: PathLike) -> None:
    """AllenNLP would test in one process after the others have left, and fail before archiving."""
    file = Path(folder, "config.json")
    config = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    if config.get("distributed") and config.get("evaluate_on_test"):
        raise InputError(
            "evaluate_on_test does not work with distributed training. Remove it, and run "
            "`allennlp evaluate` on the archive afterwards."
        )
