"""Reading tensors from safetensors and torch files, whole or sharded."""

import pickle
from pathlib import Path
from typing import Dict, List, Optional

import torch
from safetensors import SafetensorError, safe_open

from allennlp_t5heads.checkpoints.location import Location, read_json_object, refuse_lfs_pointer
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError

Tensors = Dict[str, torch.Tensor]

SAFETENSORS_FILE = "model.safetensors"
_INDEX_SUFFIX = ".index.json"
# In order of preference.
_WEIGHT_FILES = (
    SAFETENSORS_FILE,
    SAFETENSORS_FILE + _INDEX_SUFFIX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _INDEX_SUFFIX,
)


def read_published_weights(location: Location) -> Tensors:
    """The tensors of a transformers checkpoint, as stored and mapped rather than copied."""
    filename = _choose_file(location)
    if filename is None:
        raise InputError(
            f"{location.name} has no PyTorch weights: none of {', '.join(_WEIGHT_FILES)}. "
            "To train from random weights, set load_weights to false."
        )
    if not filename.endswith(_INDEX_SUFFIX):
        return read_weight_file(location.fetch(filename), mmap=True)
    shard_of = _read_index(location.fetch(filename))
    tensors: Tensors = {}
    for shard in [location.fetch(name) for name in sorted(set(shard_of.values()))]:
        for name, tensor in read_weight_file(shard, mmap=True).items():
            if shard_of.get(name, shard.name) == shard.name:
                tensors[name] = tensor
    return tensors


def stored_names(location: Location) -> Optional[List[str]]:
    """Tensor names from a shard index or a local header; None if only the weights could tell."""
    filename = _choose_file(location)
    if filename is not None and filename.endswith(_INDEX_SUFFIX):
        return list(_read_index(location.fetch(filename)))
    if filename != SAFETENSORS_FILE or not (location.folder / filename).is_file():
        return None
    try:
        with safe_open(str(location.folder / filename), framework="pt") as file:
            return list(file.keys())
    except SafetensorError:
        return None  # reported by whoever needs the weights


def read_weight_file(path: Path, mmap: bool = False) -> Tensors:
    """One file's tensors. Safetensors are always mapped; writes never reach a mapped file."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    refuse_lfs_pointer(path)
    try:
        if path.suffix == ".safetensors":
            with safe_open(str(path), framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors = load_tensors(path, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds pickled objects other than tensors, which could run "
            "code and are not loaded. Use a file that holds only a state dict."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        cause = str(error).split(". ")[0] or type(error).__name__
        raise InputError(
            f"{path} is cut short or damaged ({cause}). Download or copy it again."
        ) from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise InputError(f"{path} is not a state dict, which maps names to tensors.")
    return dict(tensors)


def as_float32(tensors: Tensors, origin: str) -> Tensors:
    """Convert in place, one tensor at a time, so that two whole copies never coexist."""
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
    return tensors


def same_matrix(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equality that leaves mapped pages untouched whenever it can."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.data_ptr() == second.data_ptr():
        return True
    return torch.equal(first[:1], second[:1]) and torch.equal(first, second)


def _choose_file(location: Location) -> Optional[str]:
    return next((name for name in _WEIGHT_FILES if location.has(name)), None)


def _read_index(path: Path) -> Dict[str, str]:
    shard_of = read_json_object(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in shard_of.values()
    ):
        raise InputError(f"{path} needs a weight_map from tensor names to files in its folder.")
    return shard_of
