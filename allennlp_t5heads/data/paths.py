"""From a data path (a file, a stem, a pattern, a list, or named parts of these) to its files."""

import glob
import json
import os
import re
from contextlib import suppress
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence

from allennlp.common import Params

from allennlp_t5heads.errors import InputError


def named_paths(data_path: Any) -> Dict[Optional[str], List[str]]:
    """The paths of each part. A data path that names no parts is one part, called None."""
    data_path = plain(data_path)
    if isinstance(data_path, str) and data_path[:1] in "{[" and not os.path.exists(data_path):
        with suppress(ValueError):  # on a command line, parts and lists are written in JSON
            data_path = json.loads(data_path)
    parts = data_path if isinstance(data_path, dict) and data_path else {None: data_path}
    for name, paths in parts.items():
        if not as_list(paths) or not all(map(_is_path, as_list(paths))):
            raise InputError(
                f"{'The data path' if name is None else f'The part {name!r}'} has no data: it is "
                f"{paths!r}. Give a file, the stem of parallel files, a pattern, or a list of them."
            )
    return {name: list(map(os.path.expanduser, as_list(paths))) for name, paths in parts.items()}


def file_groups(
    path: str, source_suffix: Optional[str], target_suffixes: Sequence[str]
) -> List[List[str]]:
    """What `path` stands for: each data file alone, and each source file with its target files."""
    parallel = _parallel_files(path, source_suffix, target_suffixes)
    if parallel or os.path.isfile(path):
        return [parallel or [path]]
    if glob.escape(path) != path and not os.path.exists(path):
        endings = [""] if source_suffix is None else ["", source_suffix, source_suffix + ".gz"]
        matches = sorted({m for end in endings for m in glob.glob(path + end, recursive=True)})
        groups = {tuple(_parallel_files(name, source_suffix, target_suffixes)) for name in matches}
        found = sorted(map(list, groups - {()})) or [[m] for m in matches if os.path.isfile(m)]
        if not found:
            raise InputError(f"The pattern {path} matches no file.")
        return found
    if source_suffix is not None:
        raise InputError(
            f"{path}{source_suffix} does not exist. With `source_suffix` set, the data path is "
            "what the names of the parallel files have in common."
        )
    problem = "is not an ordinary file" if os.path.exists(path) else "does not exist"
    raise InputError(
        f"The data path {path} {problem}. Give a data file or a pattern such as 'data/*.tsv', or "
        "set the reader's `source_suffix` and `target_suffix` if it is the stem of parallel files."
    )


def files_of(data_path: Any, reader_config: Optional[Mapping[str, Any]] = None) -> List[str]:
    """Every existing file that a reader with this config may read. A bad path gives none."""
    files: List[str] = []
    with suppress(InputError):
        for path in (path for paths in named_paths(data_path).values() for path in paths):
            for keys in _reader_blocks(plain(reader_config or {})):
                suffixes = keys.get("source_suffix"), as_list(keys.get("target_suffix"))
                with suppress(InputError):
                    files += [name for group in file_groups(path, *suffixes) for name in group]
    return list(filter(os.path.isfile, dict.fromkeys(files)))


def plain(value: Any) -> Any:
    """A config's value as ordinary dicts and lists."""
    if isinstance(value, (Params, dict)):
        items = value.params if isinstance(value, Params) else value
        return {key: plain(item) for key, item in items.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def as_list(value: Any) -> list:
    """A key that takes one value or several, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and bool(os.fspath(value))


def _reader_blocks(keys: Any) -> Iterator[Dict[str, Any]]:
    keys = keys if isinstance(keys, dict) else {}  # A type's name may stand for its block.
    yield keys
    for part in (keys.get("parts") or {}).values():
        yield {**keys, **part}
    for reader in (keys.get("readers") or {}).values():  # of the `interleaving` reader
        yield from _reader_blocks(reader)


def _parallel_files(path: str, suffix: Optional[str], target_suffixes: Sequence[str]) -> List[str]:
    if suffix is None:
        return []
    # The source file's own name, or the folder of "eng.txt" and "deu.txt", also serves.
    own_stem = re.sub(re.escape(suffix) + r"(\.gz)?$", "", path)
    for stem in (path, own_stem, os.path.join(path, "")):
        files = [_plain_or_gzipped(stem + ending) for ending in (suffix, *target_suffixes)]
        if os.path.isfile(files[0]):
            return files
    return []


def _plain_or_gzipped(path: str) -> str:
    return path + ".gz" if not os.path.exists(path) and os.path.exists(path + ".gz") else path
