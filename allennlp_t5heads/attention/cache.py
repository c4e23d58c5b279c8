"""The keys and values that the modules keep from one decoding step to the next."""

from typing import Dict, Optional, Sequence, Tuple

import torch
from torch import Tensor

Entry = Tuple[int, str]  # a layer's index, and "key" or "value"


class Cache:
    """One site's keys and values, each [sentences, H, columns, size], written in place."""

    def __init__(self, dtype: Optional[torch.dtype] = None) -> None:
        """It holds them in `dtype`, and gives them back in the type in which they came."""
        self._dtype, self._given = dtype, dtype
        self._tensors: Dict[Entry, Tensor] = {}

    def expect(self, sentences: int, columns: int, places: Sequence[Tensor]) -> None:
        """Say how much the next pass sees, and the sentence and column of each of its tokens."""
        self._sentences, self._columns, self._places = sentences, columns, places

    def update(self, entry: Entry, new: Optional[Tensor]) -> Optional[Tensor]:
        """Store `new` [tokens, H, size], if there is any. The caller masks unused columns."""
        stored = self._tensors.get(entry)
        if new is not None:
            self._given, new = new.dtype, new.to(self._dtype or new.dtype)
            if stored is None or len(stored) < self._sentences or stored.size(2) < self._columns:
                stored = self._tensors[entry] = self._grown(stored, new)
            stored[self._places[0], :, self._places[1]] = new
        if stored is None:
            return None
        return stored[: self._sentences, :, : self._columns].to(self._given)

    def _grown(self, stored: Optional[Tensor], new: Tensor) -> Tensor:
        if stored is None:
            return new.new_zeros(self._sentences, new.size(1), self._columns, new.size(2))
        sentences, heads, columns, size = stored.shape
        wider = columns if self._columns <= columns else self._columns * 5 // 4 + 8
        grown = new.new_zeros(max(sentences, self._sentences), heads, wider, size)
        grown[:sentences, :, :columns] = stored
        return grown

    def move(self, sentence: int, to: int) -> None:
        for stored in self._tensors.values():
            stored[to] = stored[sentence]
