"""The keys and values that decoding keeps from one step to the next."""

from typing import Dict, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

Entry = Tuple[int, str]  # a layer's index, and "key" or "value"

_SPARE_STEPS = 16


class Cache:
    """One site's stored tensors, each [sentences, heads, columns, size], written in place."""

    def __init__(self) -> None:
        self.tensors: Dict[Entry, Tensor] = {}
        self.columns = 0  # in use; whoever runs the step advances it

    def append(self, name: Entry, new: Tensor) -> Tensor:
        """Write `new` after the columns in use, and return them all."""
        end = self.columns + new.size(2)
        stored = self.tensors.get(name)
        if stored is None or stored.size(2) < end:
            sentences, heads, width, size = new.shape
            larger = new.new_empty(sentences, heads, end + end // 4 + _SPARE_STEPS * width, size)
            if stored is not None:
                larger[:, :, : self.columns] = stored[:, :, : self.columns]
            stored = self.tensors[name] = larger
        stored[:, :, self.columns : end] = new
        return stored[:, :, :end]

    def shrink(self, sentences: int, holes: Tensor, movers: Tensor) -> None:
        """Keep the first `sentences` rows, after moving rows `movers` into rows `holes`."""
        moves = list(zip(holes.tolist(), movers.tolist()))
        for name, stored in self.tensors.items():
            for hole, mover in moves:
                stored[hole, :, : self.columns] = stored[mover, :, : self.columns]
            self.tensors[name] = stored[:sentences]

    def keep_columns(self, columns: Tensor) -> None:
        """Copy out each row's `columns` [sentences, n], so that the memory around them is freed."""
        rows = torch.arange(len(columns), device=columns.device).unsqueeze(1)
        for name, stored in self.tensors.items():
            self.tensors[name] = stored[rows, :, columns].transpose(1, 2).contiguous()
        self.columns = columns.size(1)

    def absorb(self, others: Sequence["Cache"]) -> None:
        """Take over the others' rows. Shorter rows are padded in front, so all end together."""
        caches = [self, *others]
        columns = max(cache.columns for cache in caches)
        for name in list(self.tensors):
            used = [cache.tensors.pop(name)[:, :, : cache.columns] for cache in caches]
            self.tensors[name] = torch.cat(
                [F.pad(rows, (0, 0, columns - rows.size(2), 0)) for rows in used]
            )
        self.columns = columns
