"""Reading, checking and writing the tensors of safetensors and torch files, whole or sharded."""

import json
import math
import pickle
import re
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from allennlp_t5heads.checkpoints.location import Location, refuse_lfs_pointer
from allennlp_t5heads.checkpoints.weight_names import Tensors, same_matrix
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError

SAFETENSORS_FILE, PICKLE_FILE = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
# In order of preference.
_WEIGHT_FILES = (SAFETENSORS_FILE, SAFETENSORS_FILE + _INDEX, PICKLE_FILE, PICKLE_FILE + _INDEX)
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OTHER_TYPES = {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
_TOKEN_TABLES = ("shared.weight", "embed_tokens.weight", "lm_head.weight")
_CHUNK = 1 << 18  # values that are read at a time
_ALIGNMENT = 64  # bytes; products round otherwise on a tensor that begins elsewhere
_QUANTIZED = "Quantized checkpoints cannot be loaded; use one with floating-point weights."


def weights_filename(location: Location) -> Optional[str]:
    return next(filter(location.has, _WEIGHT_FILES), None)


def read_published_weights(location: Location) -> Tensors:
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


def read_weight_file(path: Path) -> Tensors:
    """A file's tensors at any depth, by dotted names, in memory that the file cannot change."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    refuse_lfs_pointer(path)
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        tensors = _flattened(load_tensors(path), "")
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects other than tensors, which could run "
            "code and are not loaded. If you trust it, load it yourself and save only the "
            "model's state dict with torch.save."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        cause = str(error).split(". ")[0] or type(error).__name__
        raise InputError(
            f"{path} is cut short or damaged ({cause}). Download or copy it again."
        ) from error
    if not tensors:
        raise InputError(f"{path} is not a state dict, which maps names to tensors.")
    return tensors


def _flattened(state: Any, name: str) -> Tensors:
    if not isinstance(state, dict):
        return {name[1:]: state} if name and torch.is_tensor(state) else {}
    return {k: v for key in state for k, v in _flattened(state[key], f"{name}.{key}").items()}


def _read_safetensors(path: Path) -> Tensors:
    """The library maps a file, whose pages would count beside our copy, so it only checks it."""
    with safe_open(str(path), framework="numpy") as checked:
        names = list(checked.keys())
    tensors: Tensors = {}
    buffer = torch.empty(8 * _CHUNK, dtype=torch.uint8)  # One for each would leave holes in memory.
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        # The largest come first, so that a repeated table is gone before the others need room.
        for name in sorted(names, key=lambda n: (-math.prod(header[n]["shape"]), "lm_head" in n)):
            entry = header[name]
            stored = {**_FLOATS, **_OTHER_TYPES, "BOOL": torch.bool}.get(entry["dtype"])
            if stored is None:
                raise InputError(f"{path}: {name} is stored as {entry['dtype']}. {_QUANTIZED}")
            kept = torch.float32 if stored.is_floating_point else stored
            tensor = torch.empty(entry["shape"], dtype=kept)
            file.seek(start + entry["data_offsets"][0])
            for first in range(0, tensor.numel(), _CHUNK):
                values = buffer.view(stored)[: min(_CHUNK, tensor.numel() - first)]
                room = values.view(torch.uint8).numpy()
                if file.readinto(room.data) < len(room):
                    raise EOFError("it changed while it was read")
                tensor.view(-1)[first : first + _CHUNK] = values
            tables = tensors.values() if name.endswith(_TOKEN_TABLES) else ()
            tensors[name] = next((each for each in tables if same_matrix(each, tensor)), tensor)
    return {name: tensors[name] for name in names}


def write_safetensors(path: Path, tensors: Tensors) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors would let only the owner read the file
    try:
        save_file(tensors, str(path), metadata={"format": "pt"})
    except SafetensorError as error:  # as which it reports a full disk
        raise InputError(f"{path.name} could not be written: {error}.") from error
    path.chmod(mode)


def finite_float32(tensors: Tensors, origin: str) -> Tensors:
    """Check and convert in place, one tensor at a time, so that two whole copies never coexist."""
    addresses = set()
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise InputError(f"{origin}: {name} is stored as {tensor.dtype}. {_QUANTIZED}")
        # Two names for one tensor are two parameters here, which must train apart.
        copy = tensor.data_ptr() in addresses or tensor.data_ptr() % _ALIGNMENT > 0
        tensors[name] = tensor.detach().to(torch.float32, copy=copy).contiguous()
        addresses.add(tensors[name].data_ptr())
        if first_not_finite({name: tensors[name]}):
            raise InputError(
                f"{origin}: {name} holds NaN or infinite values. The file is damaged, or the "
                "training that wrote it diverged. Use another copy, or an earlier checkpoint."
            )
    return tensors


def first_not_finite(state: Mapping[str, torch.Tensor]) -> Optional[str]:
    """The name of a tensor that holds a NaN or an infinity."""
    for name, tensor in state.items():
        # Either one spoils the sum, which unlike isfinite() makes no copy of a large table.
        if tensor.is_floating_point() and not tensor.sum(dtype=torch.float32).isfinite():
            return name
    return None


def _read_index(location: Location, filename: str) -> Dict[str, str]:
    shard_of = location.read_json(filename).get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in shard_of.values()
    ):
        raise InputError(
            f"{location.name}: {filename} needs a weight_map from tensors to files in its folder."
        )
    return shard_of
