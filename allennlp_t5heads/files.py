"""Writing that loses nothing: to a temporary name first, and over old work only when asked."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Union

from allennlp_t5heads.errors import InputError

PathLike = Union[str, os.PathLike]

# All that `new_folder` may delete, even when forced: the files of a model or tokenizer of ours.
_MODEL_FILES = {
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "pytorch_model.bin",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
}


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
    present = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if present - _MODEL_FILES:
        raise InputError(
            f"{path} already exists, and holds {min(present - _MODEL_FILES)}, which replacing it "
            "would delete. Give the name of a new folder."
        )
    _refuse_to_overwrite(path, bool(present) and not force)
    with _staging_area(path) as staging:
        (staging / "new").mkdir()
        yield staging / "new"
        if path.exists():
            os.replace(path, staging / "old")
        os.replace(staging / "new", path)


def refuse_to_replace(model: PathLike, folder: PathLike) -> None:
    model = Path(model).resolve()
    if Path(folder).resolve() in (model, *model.parents) and model.exists():
        raise InputError(f"{folder} holds the model itself. Give the name of a new folder.")


def _refuse_to_overwrite(path: Path, would_overwrite: bool) -> None:
    if would_overwrite:
        raise InputError(f"{path} already exists. Choose another name, or pass --force.")


@contextmanager
def _staging_area(path: Path) -> Iterator[Path]:
    # Beside the destination, because a rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        yield Path(folder)
