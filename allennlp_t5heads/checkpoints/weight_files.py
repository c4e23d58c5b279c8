"""Reading, checking and writing the tensors of safetensors and torch files, whole or sharded."""

import pickle
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from allennlp_t5heads.checkpoints.location import Location, refuse_lfs_pointer
from allennlp_t5heads.checkpoints.weight_names import Tensors
from allennlp_t5heads.compat.serialization import load_tensors, release_file_pages
from allennlp_t5heads.errors import InputError

SAFETENSORS_FILE, PICKLE_FILE = "model.safetensors", "pytorch_model.bin"
_INDEX = ".index.json"
# In order of preference.
_WEIGHT_FILES = (SAFETENSORS_FILE, SAFETENSORS_FILE + _INDEX, PICKLE_FILE, PICKLE_FILE + _INDEX)


def weights_filename(location: Location) -> Optional[str]:
    return next(filter(location.has, _WEIGHT_FILES), None)


def read_published_weights(location: Location) -> Tensors:
    filename = weights_filename(location)
    if filename is None:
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
    """A file's tensors at any depth, by dotted names, and mapped copy-on-write where possible."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    refuse_lfs_pointer(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(str(path))
        # A run that is still going may rewrite best.th in place, which a mapping would not survive.
        state = load_tensors(path, mmap=path.name != "best.th")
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
    tensors = _flattened(state, "") if isinstance(state, dict) else {}
    if not tensors:
        raise InputError(f"{path} is not a state dict, which maps names to tensors.")
    return tensors


def _flattened(state: Dict[Any, Any], prefix: str) -> Tensors:
    tensors = {f"{prefix}{key}": value for key, value in state.items() if torch.is_tensor(value)}
    for key, value in state.items():
        if isinstance(value, dict):
            tensors.update(_flattened(value, f"{prefix}{key}."))
    return tensors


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
            raise InputError(
                f"{origin}: {name} is stored as {tensor.dtype}. Quantized checkpoints cannot be "
                "loaded; use one with floating-point weights."
            )
        # Old safetensors files do not pad their header, which leaves the data misaligned.
        misaligned = tensor.data_ptr() % tensor.element_size() != 0
        # Two names for one tensor are two parameters here, which must train apart.
        copy = misaligned or tensor.data_ptr() in addresses
        addresses.add(tensor.data_ptr())
        tensors[name] = tensor.detach().to(torch.float32, copy=copy).contiguous()
        if first_not_finite({name: tensors[name]}):
            raise InputError(
                f"{origin}: {name} holds NaN or infinite values. The file is damaged, or the "
                "training that wrote it diverged. Use another copy, or an earlier checkpoint."
            )
        release_file_pages(tensor)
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
