"""Heads of any size for stock AllenNLP models that take an `attention`."""

from typing import Optional

import torch
from allennlp.modules.attention import Attention
from allennlp.nn.util import masked_softmax
from torch import Tensor

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.linear import Linear


@Attention.register("multi_head")
class MultiHeadAttention(Attention):
    """Scaled dot-product weights of one vector over a matrix's rows, averaged over heads."""

    def __init__(
        self,
        vector_dim: int,
        num_attention_heads: int,
        attention_head_size: int,
        matrix_dim: Optional[int] = None,
        normalize: bool = True,
    ) -> None:
        super().__init__(normalize)
        matrix_dim = vector_dim if matrix_dim is None else matrix_dim
        if min(vector_dim, matrix_dim, num_attention_heads, attention_head_size) < 1:
            raise InputError(
                "multi_head needs a positive vector_dim, matrix_dim, num_attention_heads and "
                "attention_head_size."
            )
        self._head_shape = (num_attention_heads, attention_head_size)
        self.query = Linear(vector_dim, num_attention_heads * attention_head_size, bias=False)
        self.key = Linear(matrix_dim, num_attention_heads * attention_head_size, bias=False)

    def forward(
        self, vector: Tensor, matrix: Tensor, matrix_mask: Optional[torch.BoolTensor] = None
    ) -> Tensor:
        queries = self.query(vector).view(len(vector), *self._head_shape)
        keys = self.key(matrix).view(*matrix.shape[:2], *self._head_shape)
        scores = torch.einsum("bhd,bnhd->bhn", queries, keys) * self._head_shape[1] ** -0.5
        if self._normalize:
            scores = masked_softmax(scores, matrix_mask, memory_efficient=True)
        return scores.mean(1)
