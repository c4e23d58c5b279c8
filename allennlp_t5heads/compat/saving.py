"""`torch.save` that raises an OSError on a full disk, where torch 1.12 aborts the process."""

import os
from pathlib import Path
from typing import Any, BinaryIO, Optional

import torch


class _LateFailingFile:
    """Holds back a failed write's error until torch has finished."""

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
