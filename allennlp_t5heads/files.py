"""Writing that loses nothing: to a temporary name first, and over old work only when asked.

`reads` lists what the command reads: files, model or run folders, and "-" for standard input.
None of that is replaced, even when forced. None and hub names may stand in the list.
"""

import itertools
import json
import logging
import os
import re
import shutil
import stat
import tempfile
from contextlib import contextmanager, suppress
from errno import EEXIST, ENOTDIR, ENOTEMPTY
from pathlib import Path, PureWindowsPath
from typing import Any, Iterable, Iterator, Optional, Tuple, Union

from allennlp_t5heads.errors import InputError

logger = logging.getLogger(__name__)

PathLike = Union[str, os.PathLike]
Reads = Iterable[Optional[PathLike]]

# All that `new_folder` may delete, even when forced: the files of a model or tokenizer of ours.
_MODEL_FILES = set(
    "adapter_config.json adapter_model.safetensors added_tokens.json config.json spiece.model "
    "generation_config.json model.safetensors pytorch_model.bin special_tokens_map.json "
    "t5heads.json tokenizer.json tokenizer_config.json".split()
)
_SHARD_FILE = re.compile(
    r"(pytorch_)?model(-\d+-of-\d+\.(safetensors|bin)|\.(safetensors|bin)\.index\.json)"
)
# What else a model or run folder is read for. Its other files, such as earlier outputs, are not.
_MODEL_PATTERNS = "*.safetensors *.bin *.index.json *.th model.tar.gz meta.json vocabulary/**/*"

NO_ROOM = "the disk is full, or a quota or file size limit was reached. Free some space."
# torch and safetensors raise errors of their own, with no errno.
_NO_ROOM_TEXTS = re.compile(
    "No space left|File too large|quota exceeded|PytorchStreamWriter failed writing|unexpected pos "
    "|basic_ios::clear: iostream error"
)


def user_path(name: PathLike) -> Path:
    """A shell leaves ~ as it is in --output=~/name, and so does Python."""
    return Path(os.path.expanduser(name))


@contextmanager
def new_file(
    path: PathLike,
    force: bool = False,
    reads: Reads = (),
    keep_unfinished: bool = False,
    replace_old: bool = False,
) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes `path` if the block succeeds.

    If it fails, `keep_unfinished` saves whatever was written as NAME.partial. Unlike `force`,
    `replace_old` replaces only the file that is there now, and none that is written meanwhile.
    """
    path = user_path(path)
    name, old = path.name, stamp_of(path)
    if old and not path.is_file():
        kind = "a folder" if path.is_dir() else "not an ordinary file"
        raise InputError(f"{path} is {kind}. Give the name of a file to write.")
    if old and any(map(path.samefile, _inputs(reads))):
        raise InputError(
            f"{path} is an input of this command, so it cannot be the output too. "
            "Give another name."
        )
    if old and replace_old and not path.stat().st_mode & stat.S_IWUSR:
        raise InputError(f"{path} is write-protected. Give another name, or delete it first.")
    _require_force(path, force or replace_old or not old)
    path = path.resolve() if path.is_symlink() else path
    with _staging_area(path) as staging:
        result = staging / name
        try:
            yield result
        except BaseException:
            if keep_unfinished and result.is_file() and result.stat().st_size:
                kept = _set_aside(result, f"{path}.partial")
                logger.warning("%s was not written. The unfinished output is in %s.", path, kept)
            raise
        with _unless_taken(path, result):
            if path.is_file() and (force or stamp_of(path) == old):
                shutil.copymode(path, result)
            elif result.exists():
                path.touch(exist_ok=False)  # Of two commands, only one can create it.
            os.replace(result, path)


@contextmanager
def new_folder(path: PathLike, force: bool = False, reads: Reads = ()) -> Iterator[Path]:
    """Yield an empty temporary folder, which becomes `path` if the block succeeds."""
    path = user_path(path).resolve()
    refuse_to_replace(path, reads)
    _check_folder(path, force)
    with _staging_area(path) as staging:
        (staging / "new").mkdir()
        yield staging / "new"
        with _unless_taken(path, staging / "new"):
            if _check_folder(path, force):
                os.replace(path, staging / "old")
            with suppress(FileNotFoundError):
                path.rmdir()
            os.rename(staging / "new", path)  # It fails if another command was quicker.


def write_whole(path: PathLike, content: bytes) -> None:
    """For a file of our own. A kill leaves the old one or the new one."""
    with new_file(path, force=True) as temporary:
        temporary.write_bytes(content)


def write_json(path: PathLike, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2).encode() + b"\n")


def refuse_to_replace(folder: Path, reads: Reads) -> None:
    """Refuse to replace `folder` if an input lies in it, or is reached by way of it."""
    if folder.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise InputError(f"{folder} holds the working directory. Give the name of a new folder.")
    for source in _inputs(reads):
        ways = [source, *Path(os.path.abspath(source)).parents, *source.resolve().parents]
        if folder.exists() and any(folder.samefile(way) for way in ways if way.exists()):
            raise InputError(
                f"{folder} holds the model itself or another input ({source}). "
                "Give the name of a new folder."
            )


def leads_out(name: str) -> bool:
    """Whether a stored name or pattern could mean a place outside its folder, on any system."""
    path = PureWindowsPath(name)  # It knows both slashes, and drives.
    return bool(path.anchor) or ".." in path.parts


def lacks_room(error: Optional[BaseException]) -> bool:
    """Whether a write found the disk full, or a limit on files' sizes."""
    if error is None:
        return False
    return bool(_NO_ROOM_TEXTS.search(str(error))) or lacks_room(error.__context__)


def _inputs(reads: Reads) -> Iterator[Path]:
    """Those that exist, and after a model's folder its files, which may be links to elsewhere."""
    for name in filter(None, reads):
        source = user_path("/dev/stdin" if name == "-" else name)
        patterns = (*_MODEL_FILES, *_MODEL_PATTERNS.split()) if os.path.isdir(source) else ()
        yield from filter(os.path.exists, itertools.chain([source], *map(source.glob, patterns)))


def stamp_of(path: PathLike) -> Optional[Tuple[int, int, int]]:
    status = os.stat(path) if os.path.exists(path) else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _check_folder(path: Path, force: bool) -> bool:
    """Refuse a folder that must stay, and say whether there are files to replace."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Give the name of a folder to write.")
    present = set(os.listdir(path) if path.exists() else ())
    others = present - _MODEL_FILES - ({"README.md"} if "t5heads.json" in present else set())
    others -= {name for name in others if _SHARD_FILE.fullmatch(name)}
    if others:
        raise InputError(
            f"{path} already exists, and holds {min(others)}, which replacing it would delete. "
            "Give the name of a new folder."
        )
    _require_force(path, force or not present)
    return bool(present)


def _require_force(path: Path, force: bool) -> None:
    if not force:
        raise InputError(f"{path} already exists. Choose another name, or pass --force.")


@contextmanager
def _unless_taken(path: Path, result: Path) -> Iterator[None]:
    """If the block finds another's work in `path`, both that and the `result` are kept."""
    try:
        yield
    except (InputError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (EEXIST, ENOTDIR, ENOTEMPTY):
            raise
        raise InputError(
            f"{path} already exists: something else wrote it while this command ran. It is "
            f"untouched, and the result is in {_set_aside(result, f'{path}.new')}."
        ) from error


def _set_aside(written: Path, name: str) -> str:
    names = (f"{name}{number or ''}" for number in itertools.count())
    name = next(name for name in names if not os.path.lexists(name))
    os.rename(written, name)
    return name


@contextmanager
def _staging_area(path: Path) -> Iterator[Path]:
    # Beside the destination, because a rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".partial-{path.name[:50]}-"
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
            yield Path(folder)
    except Exception as error:
        if lacks_room(error) and not isinstance(error, InputError):
            raise InputError(f"{path} could not be written: {NO_ROOM}") from error
        raise
