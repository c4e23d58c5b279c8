"""`--force`, which deletes an old run only once the new one has a model of its own."""

import logging
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator
from uuid import uuid4
from zipfile import is_zipfile

from allennlp_t5heads.checkpoints.bundle import REPLACED
from allennlp_t5heads.training.run_folder import LOCK

logger = logging.getLogger(__name__)


@contextmanager
def replacing(folder: Path, is_dry_run: bool = False) -> Iterator[None]:
    """Empties a locked folder. After a dry run, or a failure before any save, all comes back."""
    _settle(folder)  # A kill may have cut an earlier attempt short.
    _set_aside(folder)
    try:
        yield
        if not is_dry_run:
            drop_replaced(folder)
    finally:
        if _settle(folder):
            logger.info("The new run saved no weights, so %s holds the old one again.", folder)
        elif (folder / REPLACED).exists():
            logger.info("The old run stays in %s until this one ends an epoch.", folder / REPLACED)


def drop_if_superseded(folder: Path) -> None:
    if is_zipfile(folder / "best.th"):  # torch writes the zip file's index last.
        drop_replaced(folder)


def drop_replaced(folder: Path) -> None:
    """It is renamed first, so that half of it is never brought back."""
    if (folder / REPLACED).exists():
        with TemporaryDirectory(prefix=".partial-replaced-", dir=folder) as trash:
            with suppress(FileNotFoundError):  # Another process of the run was quicker.
                (folder / REPLACED).rename(Path(trash, REPLACED))


def _set_aside(folder: Path) -> None:
    entries = [entry for entry in folder.iterdir() if entry.name != LOCK]
    if entries:
        aside = _unfinished(folder)
        aside.mkdir()
        try:
            for entry in entries:
                entry.rename(aside / entry.name)
        except BaseException:
            _bring_back(aside)
            raise
        aside.rename(folder / REPLACED)


def _settle(folder: Path) -> bool:
    """Says whether the old run came back. A new one that has begun to save may yet go on."""
    drop_if_superseded(folder)
    comes_back = (folder / REPLACED).exists() and not any(folder.glob("*.th"))
    if comes_back:
        _bring_back((folder / REPLACED).rename(_unfinished(folder)))
    return comes_back


def _unfinished(folder: Path) -> Path:
    """The old run's name while its files move. Its own weights must not pass for new ones."""
    return folder / f"{REPLACED}-{uuid4().hex[:8]}"


def _bring_back(aside: Path) -> None:
    """Only what stands in an old file's place is deleted: others may write in the folder too."""
    for entry in list(aside.iterdir()):
        place = aside.parent / entry.name
        if os.path.lexists(place):
            (shutil.rmtree if place.is_dir() and not place.is_symlink() else os.remove)(place)
        entry.rename(place)
    aside.rmdir()
