"""Tensors that are read or computed only when they are needed, so that one is held at a time."""

import copy
from typing import Any, Callable, Dict, Iterator, Mapping, Optional, Sequence, Union

import torch
from torch import Tensor

_BLOCK = 1 << 20  # values


class LazyTensor:
    """The shape and type of a tensor, and the function that gives it."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, make: Callable[[], Tensor]
    ) -> None:
        self.shape, self.dtype, self._make = torch.Size(shape), dtype, make

    @staticmethod
    def of(tensor: Union[Tensor, "LazyTensor"]) -> "LazyTensor":
        if isinstance(tensor, LazyTensor):
            return tensor
        return LazyTensor(tensor.shape, tensor.dtype, tensor.detach)

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        """The same values, for which `read` gives this type unless it is asked for another."""
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def read(
        self, dtype: Optional[torch.dtype] = None, device: Any = None, rows: Optional[slice] = None
    ) -> Tensor:
        """All of it, or a run of `rows` that keeps no more than itself in memory."""
        values = self._make() if rows is None else self._make()[rows]
        return values.to(device or values.device, dtype or self.dtype, copy=rows is not None)

    def blocks(self) -> Iterator[Tensor]:
        """A matrix's rows, a few at a time."""
        return iter(self.read().split(self._block_rows))

    @property
    def _block_rows(self) -> int:
        return max(1, _BLOCK // max(1, self.shape[1:].numel()))


Entries = Dict[str, LazyTensor]


class LazyWeights(Mapping[str, Tensor]):
    """Each lookup reads a tensor, and keeps none. So `dict(weights)` reads them all."""

    def __init__(self, entries: Mapping[str, Union[Tensor, LazyTensor]]) -> None:
        self.entries = entries_of(entries)

    def __getitem__(self, name: str) -> Tensor:
        return self.entries[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def entries_of(weights: Mapping[str, Any]) -> Entries:
    """Any tensors as lazy ones, without reading them. Two names for one tensor stay so."""
    if isinstance(weights, LazyWeights):
        return dict(weights.entries)
    tensors = dict(weights)
    lazy = {id(tensor): LazyTensor.of(tensor) for tensor in tensors.values()}
    return {name: lazy[id(tensor)] for name, tensor in tensors.items()}
