"""`--force`, which deletes an old run only once the new one has saved weights of its own."""

import logging
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator
from uuid import uuid4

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


def drop_if_superseded(folder: Path) -> None:
    if any(folder.glob("*.th")):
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
    """Leaves one run in the folder, and says whether the old one came back."""
    drop_if_superseded(folder)
    is_kept = (folder / REPLACED).exists()
    if is_kept:
        _bring_back((folder / REPLACED).rename(_unfinished(folder)))
    return is_kept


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
