"""Writing that loses nothing: to a temporary name first, and over old work only when asked."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Union

from allennlp_t5heads.errors import InputError

PathLike = Union[str, os.PathLike]


@contextmanager
def new_file(path: PathLike, force: bool = False) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes `path` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not an ordinary file. Give the name of a file to write.")
    _refuse_to_overwrite(path, path.exists() and not force)
    with _staging_area(path) as staging:
        yield staging / path.name
        os.replace(staging / path.name, path)


@contextmanager
def new_folder(path: PathLike, force: bool = False) -> Iterator[Path]:
    """Yield an empty temporary folder, which becomes `path` if the block succeeds."""
    path = Path(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give the name of a folder to write.")
    path = path.resolve()
    if path in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{path} holds the working directory. Give the name of a new folder.")
    _refuse_to_overwrite(path, path.exists() and any(path.iterdir()) and not force)
    with _staging_area(path) as staging:
        (staging / "new").mkdir()
        yield staging / "new"
        if path.exists():
            os.replace(path, staging / "old")
        os.replace(staging / "new", path)


def _refuse_to_overwrite(path: Path, would_overwrite: bool) -> None:
    if would_overwrite:
        raise InputError(f"{path} already exists. Choose another name, or pass --force.")


@contextmanager
def _staging_area(path: Path) -> Iterator[Path]:
    # Beside the destination, because a rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        yield Path(folder)
