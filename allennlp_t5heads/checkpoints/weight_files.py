"""Reading, checking and writing the tensors of safetensors and torch files, whole or sharded."""

import json
import pickle
import re
import struct
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional

import torch
from safetensors import SafetensorError, safe_open

from allennlp_t5heads.checkpoints.location import Location, refuse_lfs_pointer
from allennlp_t5heads.checkpoints.stored import (
    QUANTIZED,
    StoredTensor,
    Window,
    bytes_of,
    is_finite,
    size_of,
)
from allennlp_t5heads.checkpoints.torch_files import read_torch_file
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.lazy import Entries, entries_of

SAFETENSORS_FILE, PICKLE_FILE = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
# In order of preference.
_WEIGHT_FILES = (SAFETENSORS_FILE, SAFETENSORS_FILE + _INDEX, PICKLE_FILE, PICKLE_FILE + _INDEX)
_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8},
    "BOOL": torch.bool,
}
_DAMAGE = (SafetensorError, zipfile.BadZipFile, struct.error, EOFError, OSError, RuntimeError)
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)

# By the path of an empty file that stands for them, the weights of each archive that is open.
STILL_PACKED: Dict[Path, Window] = {}


def weights_filename(location: Location) -> Optional[str]:
    return next(filter(location.has, _WEIGHT_FILES), None)


def read_published_weights(location: Location) -> Entries:
    filename = weights_filename(location)
    if filename is None:
        for variant in sorted(location.files()):
            usual = re.sub(r"\.\w+(\.\w+)$", r"\1", variant)  # as in model.fp16.safetensors
            if usual in _WEIGHT_FILES:
                raise InputError(
                    f"{location.name} has its weights only as the variant {variant}. In a folder "
                    f"of its files, rename that to {usual}."
                )
        raise InputError(
            f"{location.name} has no PyTorch weights: none of {', '.join(_WEIGHT_FILES)}."
            f"{location.note} To train from random weights, set load_weights to false."
        )
    if not filename.endswith(_INDEX):
        return read_weight_file(location.fetch(filename))
    shard_of = _read_index(location, filename)
    return {
        name: tensor
        for shard in sorted(set(shard_of.values()))
        for name, tensor in read_weight_file(location.fetch(shard)).items()
        if shard_of.get(name, shard) == shard
    }


def stored_names(location: Location) -> List[str]:
    """Tensor names from a shard index or a local header; none if only the weights could tell."""
    filename = weights_filename(location) or ""
    if filename.endswith(_INDEX):
        return list(_read_index(location, filename))
    try:
        with safe_open(str(location.folder / SAFETENSORS_FILE), framework="pt") as file:
            return list(file.keys())
    except (SafetensorError, OSError):
        return []


def read_weight_file(path: Path) -> Entries:
    """A file's tensors at any depth, by dotted names, as they are stored. None is read yet."""
    with _explained(path):
        content = STILL_PACKED.get(path.resolve()) or Window.on(path)
        read = _read_safetensors if path.suffix == ".safetensors" else read_torch_file
        tensors = read(path, content)
    if not tensors:
        raise InputError(f"{path} is not a state dict, which maps names to tensors.")
    return dict(tensors)


def require_only_tensors(path: Path) -> None:
    """For a file that `torch.load` is about to read, which before torch 2.6 unpickles anything."""
    with _explained(path):
        load_tensors(path)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    refuse_lfs_pointer(path)
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects other than tensors, which could run "
            "code and are not loaded. If you trust it, load it yourself and save only the "
            "model's state dict with torch.save."
        ) from error
    except (*_DAMAGE, *_NONSENSE) as error:
        cause = str(error).split(". ")[0] or type(error).__name__
        raise InputError(
            f"{path} is cut short or damaged ({cause}). Download or copy it again."
        ) from error


def _read_safetensors(path: Path, content: Window) -> Dict[str, StoredTensor]:
    """The library maps a file, whose pages would count beside our copy, so it only checks it."""
    with safe_open(str(path), framework="numpy") as checked:
        names = list(checked.keys())
    length = int.from_bytes(content.read_at(0, 8), "little")
    header, tensors = json.loads(content.read_at(8, length)), {}
    for name in names:
        stored, (first, last) = header[name]["dtype"], header[name]["data_offsets"]
        if stored not in _TYPES:
            raise InputError(f"{path}: {name} is stored as {stored}. {QUANTIZED}")
        values = content.part(8 + length + first, last - first)
        tensors[name] = StoredTensor(values, header[name]["shape"], _TYPES[stored])
    return tensors


def write_safetensors(path: Path, weights: Mapping[str, Any]) -> None:
    """A tensor at a time, which the library cannot do."""
    # The widest types come first, so that each tensor is aligned.
    entries = sorted(entries_of(weights).items(), key=lambda item: -size_of(item[1].dtype))
    names = {dtype: name for name, dtype in _TYPES.items()}
    header: Dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, entry in entries:
        offsets = [end, end := end + entry.numel() * size_of(entry.dtype)]
        header[name] = {"dtype": names[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, entry in entries:
            file.write(bytes_of(entry))


def as_weights(tensors: Entries, origin: str) -> Entries:
    """Stored tensors in float32. Reading one that is not finite is refused by its name."""
    return {
        name: each.as_weight(f"{origin}: {name}") if isinstance(each, StoredTensor) else each
        for name, each in tensors.items()
    }


def first_not_finite(state: Mapping[str, torch.Tensor]) -> Optional[str]:
    """The name of a tensor that holds a NaN or an infinity."""
    return next((name for name, tensor in state.items() if not is_finite(tensor)), None)


def _read_index(location: Location, filename: str) -> Dict[str, str]:
    shard_of = location.read_json(filename).get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in shard_of.values()
    ):
        raise InputError(
            f"{location.name}: {filename} needs a weight_map from tensors to files in its folder."
        )
    return shard_of
