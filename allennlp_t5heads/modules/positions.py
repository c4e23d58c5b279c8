"""A stack's position vectors: those added to its input, and those its attention reads."""

from typing import Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.attention.span import sinusoids
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.norms import LayerNorm


class Positions(nn.Module):
    def __init__(self, geometry: Geometry, attention: HeadAttention) -> None:
        super().__init__()
        self.input_scale = geometry.hidden_size**0.5 if geometry.scale_embeddings else 1.0
        self.added: Optional[str] = None
        if geometry.positions in ("sinusoidal", "learned") and attention.adds_input_positions:
            has_own = attention.position_vectors == "learned"
            self.added = "learned" if has_own else geometry.positions
        self.read = attention.position_vectors if attention.reads_positions else None

        has_table = "learned" in (self.added, self.read)
        if has_table:
            rows = torch.randn(geometry.max_positions, geometry.hidden_size)
            self.table = nn.Parameter(rows * geometry.hidden_size**-0.5)
        if self.read == "learned":
            self.norm = LayerNorm(geometry.hidden_size)
        self.limit = geometry.max_positions if has_table or attention.has_position_table else None

    def vectors(self, length: int, like: Tensor) -> Tensor:
        """What the attention reads at positions below `length`: [length, D]."""
        if self.read == "learned":
            return self.norm(self.table[:length])
        return sinusoids(length, like)

    def forward(self, embedded: Tensor, positions: Tensor) -> Tuple[Tensor, Optional[Tensor]]:
        """The stack's input and the attention's vectors, for tokens at these positions."""
        if self.added == "learned":
            embedded = embedded + F.embedding(positions, self.table)
        if self.input_scale != 1:
            embedded = embedded * self.input_scale
        if self.added != "sinusoidal" and self.read is None:
            return embedded, None
        length = int(positions.max()) + 1 if len(positions) else 0
        if self.added == "sinusoidal":
            embedded = embedded + F.embedding(positions, sinusoids(length, embedded))
        if self.read is None:
            return embedded, None
        return embedded, F.embedding(positions, self.vectors(length, embedded))
