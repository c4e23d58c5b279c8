"""`torch.load` that runs no code from the file, on old and new torch alike."""

import inspect
import os
import pickle
import types
import zipfile
from typing import Any, Dict, Union

import torch

_LOAD_OPTIONS = inspect.signature(torch.load).parameters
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
