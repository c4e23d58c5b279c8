"""Reading tensors from files: with no code run, and with no more memory than they need."""

import ctypes
import inspect
import os
import pickle
import types
import zipfile
from mmap import PAGESIZE
from typing import Any, Dict, Tuple, Union

import numpy
import torch

_LOAD_OPTIONS = inspect.signature(torch.load).parameters
_MADV_DONTNEED = 4
# The top bits of a /proc/self/pagemap entry: the page is present, is swapped, is a file's.
_ABSENT, _FROM_FILE = 0b000, 0b101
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


def is_as_in_file(tensor: torch.Tensor) -> bool:
    """Whether Linux says that nothing has written to the tensor's pages. It reads none of them."""
    is_private = tensor.device.type == "cpu" and tensor.is_contiguous() and not tensor.is_shared()
    if not (is_private and tensor.numel() and os.access("/proc/self/pagemap", os.R_OK)):
        return False
    first, last = (address // PAGESIZE for address in _addresses(tensor))
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), 8 * (last + 1 - first), 8 * first)
    states = numpy.frombuffer(entries, numpy.uint64) >> numpy.uint64(61)
    return len(states) > 0 and bool(((states == _ABSENT) | (states == _FROM_FILE)).all())


def release_file_pages(tensor: torch.Tensor) -> None:
    """Take a tensor that is mapped from a file out of memory until it is next read.

    Its values stay. Any other tensor, or one that has been written to, is left as it is.
    """
    if is_as_in_file(tensor):
        first, last = _addresses(tensor)
        start, stop = first + -first % PAGESIZE, (last + 1) // PAGESIZE * PAGESIZE
        if start < stop:
            size = ctypes.c_size_t(stop - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, _MADV_DONTNEED)


def _addresses(tensor: torch.Tensor) -> Tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + tensor.numel() * tensor.element_size() - 1
