"""Where a batch's real tokens are."""

from functools import cached_property
from typing import Optional, Tuple

import torch
from torch import Tensor


class Layout:
    """Converts between a padded batch [B, n, ...] and its real tokens alone [tokens, ...].

    The layers work on real tokens. Only the mixing of values sees the padded form.
    """

    def __init__(self, mask: Tensor, device: Optional[torch.device] = None) -> None:
        """A mask that is still on the host spares `device` a wait to count its tokens."""
        real = None if mask.all() else mask.flatten().nonzero().squeeze(1)
        self.mask = mask.bool().to(device or mask.device)
        self._real = None if real is None else real.to(self.mask.device)

    def pack(self, padded: Tensor) -> Tensor:
        tokens = padded.flatten(0, 1)
        return tokens if self._real is None else tokens.index_select(0, self._real)

    def pad(self, tokens: Tensor) -> Tensor:
        """Padding comes back as zeros."""
        if self._real is not None:
            zeros = tokens.new_zeros(self.mask.numel(), *tokens.shape[1:])
            # Not `index_copy_`, which would keep the tokens for the backward pass.
            tokens = zeros.index_put_((self._real,), tokens)
        return tokens.reshape(self.mask.shape + tokens.shape[1:])

    @cached_property
    def places(self) -> Tuple[Tensor, Tensor]:
        """Each real token's row and column in the padded batch, both [tokens]."""
        flat = self._real
        if flat is None:
            flat = torch.arange(self.mask.numel(), device=self.mask.device)
        width = self.mask.size(1)
        return torch.div(flat, width, rounding_mode="floor"), flat % width

    @cached_property
    def positions(self) -> Tensor:
        """Each column's position [n]. Columns of nothing but padding stay inside any table."""
        columns = torch.arange(self.mask.size(1), device=self.mask.device)
        return torch.minimum(columns, (columns * self.mask.any(0)).max())
