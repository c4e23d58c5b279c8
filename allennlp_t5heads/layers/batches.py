"""From lists of token ids to padded batches of similar length."""

from typing import List, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IdLists = Sequence[Sequence[int]]

WINDOW_BATCHES = 64  # of a stream, read ahead and sorted by length together
LONG_TEXT = 1024  # tokens, past which the modules' attention takes most of the memory


class Tokens(NamedTuple):
    ids: Tensor  # [batch, length]
    mask: Tensor  # [batch, length], false at padding

    @classmethod
    def padded(cls, id_lists: IdLists, device: torch.device) -> "Tokens":
        rows = [torch.tensor(ids, dtype=torch.long) for ids in id_lists]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
        return cls(ids.clamp(min=0), ids >= 0)

    def rows(self, chosen: List[int]) -> "Tokens":
        return Tokens(self.ids[chosen], self.mask[chosen])

    def unpadded(self) -> List[List[int]]:
        return [ids[mask].tolist() for ids, mask in zip(self.ids.cpu(), self.mask.cpu())]


def by_length(lengths: Sequence[int], batch_size: int) -> List[List[int]]:
    """Indices in batches, longest first, so that a batch too large for the memory fails at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches, start = [], 0
    while start < len(order):
        size = max(1, batch_size * LONG_TEXT**2 // max(LONG_TEXT, lengths[order[start]]) ** 2)
        batches.append(order[start : start + size])
        start += size
    return batches
