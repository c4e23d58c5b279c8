"""Writing that loses nothing: to a temporary name first, and over old work only when asked.

`reads` lists what the command reads: files, model or run folders, and stems of parallel files.
None of that is replaced, even when forced. None, "-" and hub names may stand in the list.
"""

import errno
import glob
import os
import tempfile
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Iterable, Iterator, Optional, Union

from allennlp_t5heads.errors import InputError

PathLike = Union[str, os.PathLike]
Reads = Iterable[Optional[PathLike]]

# All that `new_folder` may delete, even when forced: the files of a model or tokenizer of ours.
_MODEL_FILES = {
    "adapter_config.json",
    "adapter_model.safetensors",
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "pytorch_model.bin",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
}
# What else a model or run folder is read for. Its other files, such as earlier outputs, are not.
_MODEL_PATTERNS = (
    "*.safetensors *.bin *.index.json *.th model.tar.gz meta.json vocabulary/*".split()
)
_NEVER_PARALLEL_TEXT = (".html", ".pdf", ".png", ".svg", ".tar.gz")


@contextmanager
def new_file(path: PathLike, force: bool = False, reads: Reads = ()) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes `path` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Give the name of a file to write.")
        for source in filter(None, reads):
            if _belongs_to(path, Path(source)):
                raise InputError(
                    f"{path} is an input of this command, so it cannot be the output too. "
                    "Give another name."
                )
        _require_force(path, force)
    with _staging_area(path) as staging:
        yield staging / path.name
        os.replace(staging / path.name, path)


@contextmanager
def new_folder(path: PathLike, force: bool = False, reads: Reads = ()) -> Iterator[Path]:
    """Yield an empty temporary folder, which becomes `path` if the block succeeds."""
    path = Path(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give the name of a folder to write.")
    path = path.resolve()
    if path in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{path} holds the working directory. Give the name of a new folder.")
    for source in filter(None, reads):
        refuse_to_replace(source, path)
    present = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if present - _MODEL_FILES:
        raise InputError(
            f"{path} already exists, and holds {min(present - _MODEL_FILES)}, which replacing it "
            "would delete. Give the name of a new folder."
        )
    if present:
        _require_force(path, force)
    with _staging_area(path) as staging:
        (staging / "new").mkdir()
        yield staging / "new"
        if path.exists():
            os.replace(path, staging / "old")
        os.replace(staging / "new", path)


def refuse_to_replace(source: PathLike, folder: PathLike) -> None:
    """Refuse to replace `folder` if it is `source` or holds it."""
    resolved = Path(source).resolve()
    if resolved.exists() and Path(folder).resolve() in (resolved, *resolved.parents):
        raise InputError(
            f"{folder} holds the model itself or another input ({source}). "
            "Give the name of a new folder."
        )


def _belongs_to(file: Path, source: Path) -> bool:
    """Whether reading `source` may read the existing `file`."""
    if source.is_dir():
        patterns = (*_MODEL_FILES, *_MODEL_PATTERNS)
        names = [os.path.relpath(file, source), os.path.relpath(file.resolve(), source.resolve())]
        inside = [name for name in names if not name.startswith(os.pardir)]
        return any(fnmatch(name, pattern) for name in inside for pattern in patterns)
    if source.exists():
        return file.samefile(source)
    parallel = glob.glob(glob.escape(str(source)) + ".*")
    texts = [name for name in parallel if not name.endswith(_NEVER_PARALLEL_TEXT)]
    return len(texts) > 1 and any(map(file.samefile, texts))


def _require_force(path: Path, force: bool) -> None:
    if not force:
        raise InputError(f"{path} already exists. Choose another name, or pass --force.")


@contextmanager
def _staging_area(path: Path) -> Iterator[Path]:
    # Beside the destination, because a rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        try:
            yield Path(folder)
        except OSError as error:
            # A write that finds no room does not say which file it was writing.
            if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT) and not error.filename:
                error.filename = str(path)
            raise
