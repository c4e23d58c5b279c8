"""torch's files on any release: read with no code run, and written with a full disk as an error."""

import inspect
import os
import pickle
import types
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Dict, Optional, Union

import torch

HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(torch.load).parameters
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
        return partial(super().find_class(module, name))  # so that the file cannot alter it


TENSOR_PICKLE = types.SimpleNamespace(
    __name__="tensor_pickle",
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def load_tensors(path: Union[str, os.PathLike]) -> Any:
    """Read a `torch.save` file onto the CPU. Any object that is not a tensor or a plain container
    raises `pickle.UnpicklingError`."""
    with open(path, "rb") as file:
        is_zipped = file.read(4) == b"PK\x03\x04"
    options: Dict[str, Any] = {"pickle_module": TENSOR_PICKLE}
    if HAS_WEIGHTS_ONLY:
        # From 2.16, torch's own check refuses the unzipped files that it wrote before 1.6.
        options = {"weights_only": True} if is_zipped else {**options, "weights_only": False}
    return torch.load(os.fspath(path), map_location="cpu", **options)


class _LateFailingFile:
    """Holds back a failed write's error, on which torch 1.12 would abort the process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: Optional[OSError] = None

    def write(self, data: bytes) -> None:
        try:
            if self.error is None:
                self._file.write(data)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        pass


def save_tensors(state: Any, path: Path) -> None:
    """When this returns, the file outlasts a power cut."""
    with path.open("wb") as file:
        guarded = _LateFailingFile(file)
        torch.save(state, guarded)  # type: ignore[arg-type]
        if guarded.error:
            raise guarded.error
        file.flush()
        os.fsync(file.fileno())
