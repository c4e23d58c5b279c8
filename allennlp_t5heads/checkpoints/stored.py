"""Bytes and tensors that stay in their file, even a gzipped one, until they are read."""

import copy
import io
import os
import threading
import weakref
import zlib
from pathlib import Path
from typing import Any, Callable, Iterator, Optional, Sequence

import torch
from torch import Tensor

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.lazy import LazyTensor

ReadAt = Callable[[int, int], bytes]  # gives as many bytes from a position on, or fewer at the end

QUANTIZED = "Quantized checkpoints cannot be loaded; use one with floating-point weights."
_CHUNK = 1 << 18  # bytes that are read at a time
_MARK_SPACING = 1 << 23  # bytes between the places from which inflating can resume, of 40 kB each
_GZIP = 16 + zlib.MAX_WBITS


class Window(io.RawIOBase):
    """A run of bytes as a file. Threads may share its `read_at`."""

    def __init__(self, source: ReadAt, size: int, start: int = 0) -> None:
        self._source, self.size, self._start, self._position = source, size, start, 0

    @classmethod
    def on(cls, path: Path) -> "Window":
        """The file stays open while anything may read it, so it can be replaced or deleted."""
        file, lock = open(path, "rb", buffering=0), threading.Lock()
        first = os.fstat(file.fileno())

        def read_at(position: int, count: int) -> bytes:
            with lock:
                file.seek(position)
                content, now = file.read(count), os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (first.st_size, first.st_mtime_ns):
                raise InputError(f"{path} changed while it was read. Try again when it is whole.")
            return content

        weakref.finalize(read_at, file.close)
        return cls(read_at, first.st_size)

    def part(self, start: int, size: int) -> "Window":
        if not 0 <= start <= start + size <= self.size:
            raise EOFError("it ends before its contents do")
        return Window(self._source, size, self._start + start)

    def read_at(self, position: int, count: int) -> bytes:
        count = min(count, self.size - position)
        return self._source(self._start + position, count) if count > 0 else b""

    def readinto(self, room: Any) -> int:
        content = self.read_at(self._position, len(room))
        room[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class Inflated:
    """The content of a gzip file at any position. Python's own would start over to go back."""

    def __init__(self, file: Window) -> None:
        self._file, self._lock = file, threading.Lock()
        self._position, self._in_file, self._inflater = 0, 0, zlib.decompressobj(_GZIP)
        self._marks = [(0, self._inflater.copy())]

    def read_at(self, position: int, count: int) -> bytes:
        with self._lock:
            mark = min(position // _MARK_SPACING, len(self._marks) - 1)
            if not mark * _MARK_SPACING <= self._position <= position:
                self._position, (self._in_file, inflater) = mark * _MARK_SPACING, self._marks[mark]
                self._inflater = inflater.copy()
            for _ in self._pieces_up_to(position):
                pass
            return b"".join(self._pieces_up_to(position + count))

    def _pieces_up_to(self, end: int) -> Iterator[bytes]:
        while self._position < end:
            most = min(end - self._position, _CHUNK, _MARK_SPACING - self._position % _MARK_SPACING)
            packed = self._file.read_at(self._in_file, min(most, _CHUNK // 4) + 64)
            if self._inflater.eof:  # Zeros may follow, or another stream.
                if not packed:
                    return
                self._in_file += len(packed) - len(packed.lstrip(b"\0"))
                if any(packed):
                    self._inflater = zlib.decompressobj(_GZIP)
                continue
            inflater = self._inflater
            piece = inflater.decompress(packed, most)
            if not (piece or packed or inflater.eof):
                raise EOFError("it ends too early")
            left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            self._position += len(piece)
            self._in_file += len(packed) - len(left)
            if self._position == len(self._marks) * _MARK_SPACING:
                self._marks.append((self._in_file, inflater.copy()))
            yield piece


class StoredTensor(LazyTensor):
    """Read a chunk at a time into its type and device, so that no other copy of it exists."""

    def __init__(
        self,
        content: Window,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Optional[Sequence[int]] = None,
    ) -> None:
        """`content` holds its values and no others. Without `strides` they lie row by row."""
        self.shape, self.dtype = torch.Size(shape), dtype
        self._content, self._stored_type, self._strides = content, dtype, strides
        self._label: Optional[str] = None

    def as_weight(self, label: str) -> "StoredTensor":
        """In float32, and refused as `label` wherever it is not finite."""
        if not self.dtype.is_floating_point:
            raise InputError(f"{label} is stored as {self.dtype}. {QUANTIZED}")
        weight = copy.copy(self)
        weight.dtype, weight._label = torch.float32, label
        return weight

    def read(
        self, dtype: Optional[torch.dtype] = None, device: Any = None, rows: Optional[slice] = None
    ) -> Tensor:
        dtype, device, shape, first = dtype or self.dtype, device or "cpu", self.shape, 0
        if self._strides is not None:
            flat = self._values(0, self._content.size // size_of(self._stored_type), dtype, "cpu")
            return flat.as_strided(shape, self._strides)[rows or ...].contiguous().to(device)
        if rows is not None:
            chosen = range(len(self))[rows]
            shape, first = torch.Size([len(chosen), *shape[1:]]), chosen.start * shape[1:].numel()
        return self._values(first, shape.numel(), dtype, device).view(shape).detach()

    def blocks(self) -> Iterator[Tensor]:
        step = self._block_rows
        return (self.read(rows=slice(top, top + step)) for top in range(0, len(self), step))

    def _values(self, first: int, count: int, dtype: torch.dtype, device: Any) -> Tensor:
        values, size = torch.empty(count, dtype=dtype, device=device), size_of(self._stored_type)
        for done in range(0, count, _CHUNK):
            content = self._content.read_at((first + done) * size, min(_CHUNK, count - done) * size)
            chunk = torch.frombuffer(bytearray(content), dtype=self._stored_type)
            if self._label and not is_finite(chunk):
                raise InputError(
                    f"{self._label} holds NaN or infinite values. The file is damaged, or the "
                    "training that wrote it diverged. Use another copy, or an earlier checkpoint."
                )
            values[done : done + _CHUNK].copy_(chunk)
        return values


def size_of(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype).element_size()


def is_finite(tensor: Tensor) -> bool:
    """A NaN or an infinity spoils the sum, which unlike isfinite() makes no copy of the tensor."""
    return not tensor.is_floating_point() or bool(tensor.sum(dtype=torch.float32).isfinite())


def bytes_of(entry: LazyTensor) -> memoryview:
    tensor = entry.read(device="cpu")
    if tensor.shape != entry.shape:
        raise ValueError(f"A tensor of shape {tensor.shape} was announced as {entry.shape}.")
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")
