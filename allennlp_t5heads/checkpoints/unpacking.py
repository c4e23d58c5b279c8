"""Unpacking an archive into a private temporary folder, safely and once per process."""

import atexit
import gzip
import os
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Dict, Tuple

from allennlp_t5heads.checkpoints.bundle import MANIFEST
from allennlp_t5heads.checkpoints.location import refuse_lfs_pointer
from allennlp_t5heads.errors import InputError

WEIGHTS_FILE = "weights.th"
_CHUNK_BYTES = 1 << 20

_unpacked: Dict[Tuple[Path, int, int, bool], Path] = {}


def unpack_archive(path: Path, with_weights: bool = True) -> Path:
    """The folder of an archive's files, which is removed when this process ends."""
    status = path.stat()
    key = (path.resolve(), status.st_mtime_ns, status.st_size, with_weights)
    if key not in _unpacked:
        refuse_lfs_pointer(path)
        folder = Path(tempfile.mkdtemp(prefix="t5heads-"))
        atexit.register(_remove, folder, os.getpid())
        try:
            _extract(path, folder, with_weights)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise InputError(
                f"{path} is not a model archive (model.tar.gz), or is cut short or damaged "
                f"({error}). For a transformers checkpoint, give its folder."
            ) from error
        _unpacked[key] = folder
    return _unpacked[key]


def _extract(path: Path, folder: Path, with_weights: bool) -> None:
    with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            target = folder / _safe_name(member, path)
            if target == folder / WEIGHTS_FILE and not with_weights:
                if (folder / MANIFEST).exists() and (folder / "config.json").exists():
                    return
                continue
            content = archive.extractfile(member)
            if content is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with open(target, "wb") as file:
                    shutil.copyfileobj(content, file, _CHUNK_BYTES)
        # gzip verifies its checksum only at the very end, which tarfile never reaches.
        while stream.read(_CHUNK_BYTES):
            pass


def _safe_name(member: tarfile.TarInfo, archive: Path) -> PurePosixPath:
    name = PurePosixPath(member.name.replace("\\", "/"))
    if name.is_absolute() or ".." in name.parts or name.parts and name.parts[0].endswith(":"):
        raise InputError(f"{archive} is unsafe: {member.name!r} lies outside the archive's folder.")
    if not (member.isfile() or member.isdir()):
        raise InputError(f"{archive} is unsafe: {member.name!r} is a link or a device.")
    return name


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must not take the folder from its parent
        shutil.rmtree(folder, ignore_errors=True)
