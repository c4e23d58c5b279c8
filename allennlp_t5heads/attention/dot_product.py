"""Dot-product attention, with T5's learned bias for each bucket of distances."""

import math
from functools import lru_cache
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.compat import kernels


@lru_cache(maxsize=None)
@torch.inference_mode(False)  # Decoding may ask first, and training needs the same tensor.
def bucket_table(buckets: int, max_distance: int, causal: bool, device: torch.device) -> Tensor:
    """The bucket of each offset j − i from −max_distance to max_distance.

    Each direction has a bucket for every short distance, then buckets that widen geometrically.
    """
    offsets = torch.arange(-max_distance, max_distance + 1)
    per_direction = buckets if causal else buckets // 2
    distances = (-offsets).clamp(min=0) if causal else offsets.abs()
    exact = per_direction // 2
    # In float32 and in this order, so that boundaries round as they did in pretraining.
    reach = torch.log(distances.clamp(min=1).float() / exact) / math.log(max_distance / exact)
    wide = (exact + (reach * (per_direction - exact)).long()).clamp(max=per_direction - 1)
    table = torch.where(distances < exact, distances, wide)
    return (table if causal else table + per_direction * (offsets > 0)).to(device)


@HeadAttention.register("dot_product")
class DotProductAttention(HeadAttention):
    def __init__(
        self,
        scale_energies: bool = True,
        relative_attention_num_buckets: Optional[int] = None,
        relative_attention_max_distance: int = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.relative_attention_num_buckets = relative_attention_num_buckets
        self.relative_attention_max_distance = relative_attention_max_distance
        if not scale_energies:
            if kwargs.get("initialize", True):
                self.query.weight.data.mul_(self.scale)  # T5 scales at the start instead.
            self.scale = 1.0
        if relative_attention_num_buckets is not None:
            self.relative_attention_bias = nn.Embedding(
                relative_attention_num_buckets, self.num_original_heads
            )
            nn.init.normal_(self.relative_attention_bias.weight, std=self.hidden_size**-0.5)

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        return queries @ keys.transpose(2, 3)

    def position_bias(self, span: Span) -> Optional[Tensor]:
        if self.relative_attention_num_buckets is None:
            return None
        limit = self.relative_attention_max_distance
        buckets, device = self.relative_attention_num_buckets, span.allowed.device
        table = bucket_table(buckets, limit, self.is_decoder, device)
        by_offset = self.relative_attention_bias(table)  # Shape: [2 · limit + 1, H]
        offsets = span.offsets[:, 0].clamp(-limit, limit) + limit  # Shape: [B or 1, queries, keys]
        return F.embedding(offsets, by_offset).permute(0, 3, 1, 2).contiguous()

    def fused_mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, span: Span, bias: Optional[Tensor]
    ) -> Optional[Tensor]:
        # A subclass may have changed the weights, and the kernel would not know.
        if type(self) is not DotProductAttention or not kernels.HAS_FUSED_ATTENTION:
            return None
        rate = self.dropout if self.training else 0.0
        # The CPU's kernel has neither dropout nor a gradient for the bias.
        if kernels.on_cpu(queries) and (rate or torch.is_grad_enabled()):
            return None
        addend = span.addend(bias, queries.dtype)
        return kernels.fused_attention(queries, keys, values, addend, rate, self.scale)
