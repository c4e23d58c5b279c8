"""Writing that loses nothing: to a temporary name first, and over old work only when asked.

`reads` lists what the command reads: files, model or run folders, and stems of parallel files.
None of that is replaced, even when forced. None, "-" and hub names may stand in the list.
"""

import glob
import itertools
import logging
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Iterable, Iterator, Optional, Union

from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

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

NO_ROOM = "the disk is full, or a quota or file size limit was reached. Free some space."
# torch and safetensors raise errors of their own, with no errno.
_NO_ROOM_TEXTS = re.compile(
    "No space left|File too large|quota exceeded|PytorchStreamWriter failed writing|unexpected pos "
)


@contextmanager
def new_file(
    path: PathLike, force: bool = False, reads: Reads = (), keep_unfinished: bool = False
) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes `path` if the block succeeds.

    If it fails, `keep_unfinished` saves whatever was written as NAME.partial.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if path.exists():
        if not path.is_file():
            raise InputError(f"{path} is not an ordinary file. Give the name of a file to write.")
        refuse_to_overwrite(path, reads)
        _require_force(path, force)
    name = path.name
    path = path.resolve() if path.is_symlink() else path
    with _staging_area(path) as staging:
        try:
            yield staging / name
        except BaseException:
            if keep_unfinished:
                _keep_unfinished(staging / name, path)
            raise
        if path.exists():
            shutil.copymode(path, staging / name)
        os.replace(staging / name, path)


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


def refuse_to_overwrite(file: PathLike, reads: Reads) -> None:
    sources = (Path(source).expanduser() for source in reads if source)
    if os.path.exists(file) and any(_belongs_to(Path(file), source) for source in sources):
        raise InputError(
            f"{file} is an input of this command, so it cannot be the output too. "
            "Give another name."
        )


def refuse_to_replace(source: PathLike, folder: PathLike) -> None:
    """Refuse to replace `folder` if it is `source` or holds it."""
    resolved = Path(source).expanduser().resolve()
    if resolved.exists() and Path(folder).resolve() in (resolved, *resolved.parents):
        raise InputError(
            f"{folder} holds the model itself or another input ({source}). "
            "Give the name of a new folder."
        )


def lacks_room(error: Optional[BaseException]) -> bool:
    """Whether a write found the disk full, or a limit on files' sizes."""
    if error is None:
        return False
    return bool(_NO_ROOM_TEXTS.search(str(error))) or lacks_room(error.__context__)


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


def _keep_unfinished(written: Path, path: Path) -> None:
    if written.is_file() and written.stat().st_size:
        names = (f"{path}.partial{number or ''}" for number in itertools.count())
        name = next(name for name in names if not os.path.lexists(name))
        os.replace(written, name)
        logger.warning("%s was not written. The unfinished output is in %s.", path, name)


@contextmanager
def _staging_area(path: Path) -> Iterator[Path]:
    # Beside the destination, because a rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            yield Path(folder)
    except Exception as error:
        if lacks_room(error) and not isinstance(error, InputError):
            raise InputError(f"{path} could not be written: {NO_ROOM}") from error
        raise
