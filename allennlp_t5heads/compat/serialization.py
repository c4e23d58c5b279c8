"""Reading tensors from files: with no code run, and with no more memory than they need."""

import ctypes
import inspect
import os
import pickle
import types
import zipfile
from mmap import PAGESIZE
from typing import Any, Dict, Union

import numpy
import torch

_LOAD_OPTIONS = inspect.signature(torch.load).parameters
_MADV_DONTNEED = 4
# The top bits of a /proc/self/pagemap entry: the page is present, is swapped, is a file's.
_ABSENT_OR_FROM_FILE = (0b000, 0b101)
_TENSOR_BUILDERS = {
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class _TensorUnpickler(pickle.Unpickler):
    """Stands in for `weights_only`. Torch resolves its storage types before asking this class."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _TENSOR_BUILDERS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")
        return super().find_class(module, name)


_TENSOR_PICKLE = types.SimpleNamespace(
    __name__="tensor_pickle",
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def load_tensors(path: Union[str, os.PathLike], mmap: bool = False) -> Any:
    """Load a `torch.save` file of tensors and plain containers onto the CPU.

    `mmap` asks for a copy-on-write mapping, so use it only on files that nothing will rewrite.
    Any other pickled object raises `pickle.UnpicklingError`.
    """
    options: Dict[str, Any] = {}
    if "weights_only" in _LOAD_OPTIONS:
        options["weights_only"] = True
    else:
        options["pickle_module"] = _TENSOR_PICKLE
    if mmap and "mmap" in _LOAD_OPTIONS and zipfile.is_zipfile(path):
        options["mmap"] = True
    return torch.load(os.fspath(path), map_location="cpu", **options)


def release_file_pages(tensor: torch.Tensor) -> None:
    """Take a tensor that is mapped from a file out of memory until it is next read.

    Its values stay. Any other tensor, or one that has been written to, is left as it is.
    """
    if tensor.device.type != "cpu" or not os.access("/proc/self/pagemap", os.R_OK):
        return
    first = -(-tensor.data_ptr() // PAGESIZE)
    count = (tensor.data_ptr() + tensor.numel() * tensor.element_size()) // PAGESIZE - first
    if count < 1 or not tensor.is_contiguous():
        return
    with open("/proc/self/pagemap", "rb") as pagemap:
        entries = numpy.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * first), numpy.uint64)
    states = entries >> numpy.uint64(61)
    if states.any() and numpy.isin(states, _ABSENT_OR_FROM_FILE).all():
        start, size = ctypes.c_void_p(first * PAGESIZE), ctypes.c_size_t(count * PAGESIZE)
        ctypes.CDLL(None).madvise(start, size, _MADV_DONTNEED)
