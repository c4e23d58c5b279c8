"""The files of `torch.save`, a tensor at a time. torch itself reads and writes them only whole."""

import io
import os
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Tuple

import torch

from allennlp_t5heads.checkpoints.stored import QUANTIZED, StoredTensor, Window, bytes_of, size_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.lazy import LazyTensor, entries_of

_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_ZIP = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<4s22xHH")  # ends in the lengths of the name and the extra field
_EXTRA_FIELDS = 4 + 20  # bytes: the head of our padding, and a member's 64-bit sizes
_ALIGNMENT = 64  # of each storage in a file, as torch has it for `mmap`


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: Tuple[int, ...]
    strides: Tuple[int, ...]


def _view(storage: _Storage, offset: int, shape: Any, strides: Any, *_: Any) -> _View:
    return _View(storage, offset, tuple(shape), tuple(strides))


def _no_tensor(*_: Any) -> None:
    """For a plain value beside the tensors, such as the device of a trainer."""


_BUILDERS: Dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    **dict.fromkeys(["torch.Tensor", "torch.device", "_codecs.encode"], _no_tensor),
    **{f"__builtin__.{name}": _no_tensor for name in ("set", "complex", "bytearray")},
}


class _Unpickler(pickle.Unpickler):
    """Builds only containers, and notes of where the tensors are."""

    def __init__(self, file: Any, path: Path, types: Dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self._path, self._types = path, types

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return None
        if name in ("_rebuild_qtensor", "_rebuild_tensor_v3"):
            raise InputError(f"{self._path} holds tensors of an unusual type. {QUANTIZED}")
        if f"{module}.{name}" not in _BUILDERS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")
        return partial(_BUILDERS[f"{module}.{name}"])  # so that the file cannot alter it

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, _, *view = saved
        if any(view):
            raise ValueError("it was written before torch 0.4")
        self._types[key] = dtype
        return _Storage(key, dtype)


def read_torch_file(path: Path, content: Window) -> Dict[str, StoredTensor]:
    """The tensors at any depth, by dotted names. Those that are one in the file are one here."""
    read = _read_zipped if content.read_at(0, 4) == _ZIP else _read_unzipped
    state, storages = read(path, content, io.BufferedReader(content.part(0, content.size)))
    views = _flattened(state, "")
    tensors = {view: _tensor(storages[view.storage.key], view) for view in views.values()}
    return {name: tensors[view] for name, view in views.items()}


def _read_zipped(path: Path, content: Window, file: Any) -> Tuple[Any, Dict[str, Window]]:
    members = {each.filename.partition("/")[2]: each for each in zipfile.ZipFile(file).infolist()}

    @lru_cache(maxsize=None)  # Not before it is read: in an archive each jump takes time.
    def start_of(name: str) -> int:
        place = members[name].header_offset
        start = place + _ZIP_HEADER.size
        mark, *lengths = _ZIP_HEADER.unpack(content.read_at(place, _ZIP_HEADER.size))
        start += sum(lengths)
        if mark != _ZIP or start + members[name].file_size > content.size:
            raise InputError(f"{path} is damaged at {name}. Download or copy it again.")
        return start

    def window(name: str) -> Window:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was zipped anew")
        content.part(member.header_offset, _ZIP_HEADER.size + member.file_size)  # checks its place
        return Window(
            lambda at, count: content.read_at(start_of(name) + at, count), member.file_size
        )

    if "byteorder" in members and window("byteorder").read() != b"little":
        raise ValueError("its numbers are big-endian")
    types: Dict[str, torch.dtype] = {}
    state = _Unpickler(io.BufferedReader(window("data.pkl")), path, types).load()
    return state, {key: window(f"data/{key}") for key in types}


def _read_unzipped(path: Path, content: Window, file: Any) -> Tuple[Any, Dict[str, Window]]:
    """As before torch 1.6: three pickles of versions, the state, its keys, and their storages."""
    types, storages = {}, {}  # type: ignore[var-annotated]
    *_, state, keys = (_Unpickler(file, path, types).load() for _ in range(5))
    position = file.tell()
    for key in keys:
        size = int.from_bytes(content.read_at(position, 8), "little") * size_of(types[key])
        storages[key] = content.part(position + 8, size)
        position += 8 + size
    return state, storages


def _flattened(state: Any, name: str) -> Dict[str, _View]:
    if not isinstance(state, dict):
        return {name[1:]: state} if name and isinstance(state, _View) else {}
    return {k: v for key in state for k, v in _flattened(state[key], f"{name}.{key}").items()}


def _tensor(storage: Window, view: _View) -> StoredTensor:
    dtype, layout = view.storage.dtype, _layout(view.shape, view.strides)
    span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides))
    content = storage.part(view.offset * size_of(dtype), span * size_of(dtype) * all(view.shape))
    return StoredTensor(
        content, view.shape, dtype, None if layout.is_contiguous() else view.strides
    )


def _layout(shape: Any, strides: Optional[Tuple[int, ...]] = None) -> torch.Tensor:
    if strides is None:
        return torch.empty(shape, device="meta")
    return torch.empty_strided(shape, strides, device="meta")


class _Saved(NamedTuple):
    """Pickles as a tensor whose values are in the storage `key`."""

    key: str
    entry: LazyTensor

    def __reduce__(self) -> Any:
        storage, shape = _Storage(self.key, self.entry.dtype), tuple(self.entry.shape)
        arguments: Any = storage, 0, shape, _layout(shape).stride(), False, OrderedDict()
        return torch._utils._rebuild_tensor_v2, arguments


def write_torch_file(path: Path, weights: Mapping[str, Any]) -> None:
    """A state dict for `torch.load`. Each tensor is read once, and in order."""
    entries, names = entries_of(weights), {dtype: name for name, dtype in _STORAGES.items()}
    saved = {each: _Saved(str(n), each) for n, each in enumerate(dict.fromkeys(entries.values()))}
    counts = {key: entry.numel() for key, entry in saved.values()}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, _Storage):
                return None
            return (
                "storage",
                getattr(torch, names[value.dtype]),
                value.key,
                "cpu",
                counts[value.key],
            )

    state = io.BytesIO()
    Pickler(state, protocol=2).dump({name: saved[entry] for name, entry in entries.items()})
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            _add(archive, file.tell(), "data.pkl", state.getbuffer())
            for key, entry in saved.values():
                _add(archive, file.tell(), f"data/{key}", bytes_of(entry))
            _add(archive, file.tell(), "version", memoryview(b"3\n"))
        file.flush()
        os.fsync(file.fileno())


def _add(archive: zipfile.ZipFile, position: int, name: str, content: memoryview) -> None:
    member = zipfile.ZipInfo(f"archive/{name}")
    padding = -(position + _ZIP_HEADER.size + len(member.filename) + _EXTRA_FIELDS) % _ALIGNMENT
    member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=True) as file:
        file.write(content)
