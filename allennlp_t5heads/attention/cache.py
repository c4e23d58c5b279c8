"""The keys and values that decoding keeps from one step to the next."""

from typing import Dict, Optional, Sequence, Tuple

from torch import Tensor

Entry = Tuple[int, str]  # a layer's index, and "key" or "value"


class Cache:
    """One site's keys and values, each [sentences, H, columns, size], written in place.

    Whoever runs the step says in `places` where its tokens go, and masks the unused columns.
    """

    places: Tuple[Tensor, Tensor]  # each new token's sentence and column

    def __init__(self, sentences: int, columns: int) -> None:
        self.sentences, self.columns = sentences, columns
        self.tensors: Dict[Entry, Tensor] = {}

    def update(self, entry: Entry, new: Optional[Tensor]) -> Optional[Tensor]:
        """Store `new` [tokens, H, size], if there is any, and return all that is stored."""
        stored = self.tensors.get(entry)
        if new is not None:
            if stored is None:
                stored = self.tensors[entry] = self._zeros(entry, new)
            stored[self.places[0], :, self.places[1]] = new
        return stored

    def _zeros(self, entry: Entry, like: Tensor) -> Tensor:
        heads, size = like.size(1), like.size(-1)
        if entry[1] == "value":
            return like.new_zeros(self.sentences, heads, self.columns, size)
        # Keys lie transposed, so that a query's energies are a weighted sum of whole rows.
        return like.new_zeros(self.sentences, heads, size, self.columns).transpose(2, 3)

    def shrink(self, sentences: int, moves: Sequence[Tuple[int, int]]) -> None:
        """Keep the first `sentences` rows, after copying each move's second row to its first."""
        self.sentences = sentences
        for entry, stored in self.tensors.items():
            for hole, mover in moves:
                stored[hole] = stored[mover]
            self.tensors[entry] = stored[:sentences]

    def reallocate(self, columns: int, others: Sequence["Cache"] = ()) -> None:
        """Move to new memory of this width, followed by the rows of `others`, which lose them."""
        self.sentences += sum(other.sentences for other in others)
        self.columns = columns
        for entry in self.tensors:
            parts = [self.tensors[entry], *(other.tensors.pop(entry) for other in others)]
            joined = self.tensors[entry] = self._zeros(entry, parts[0])
            for rows, part in zip(joined.split([len(part) for part in parts]), parts):
                rows[:, :, : part.size(2)] = part[:, :, :columns]
