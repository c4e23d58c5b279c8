"""Attentions that give their weights directly, with no queries, keys or softmax."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.attention.positional import look_up
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.precision import wide_type


class DirectAttention(HeadAttention):
    query_input = None
    key_input = None
    softmax = False


@HeadAttention.register("linear")
class LinearAttention(DirectAttention):
    """A learned weight for each head and pair of positions."""

    has_position_table = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        heads, positions = self.num_attention_heads, self.max_positions
        bound = math.sqrt(6 / (heads + 1)) / positions
        self.mixing = nn.Parameter(torch.empty(heads, positions, positions).uniform_(-bound, bound))

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        return look_up(self.mixing, span.query_positions, span.key_positions)


@HeadAttention.register("gated_linear")
class GatedLinearAttention(LinearAttention):
    gated = True


@HeadAttention.register("gaussian")
class GaussianAttention(DirectAttention):
    """A fixed bell of width 1. Heads peak in turn on the previous, same and next token."""

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        heads = torch.tensor(self.heads, device=span.offsets.device)
        peaks = heads % (2 if self.is_decoder else 3) - 1
        distances = (span.offsets - peaks.view(1, -1, 1, 1)).to(wide_type(self.output.weight.dtype))
        # The far tail is dropped before it reaches denormal numbers, which are slow to multiply.
        bell = torch.exp(-0.5 * distances.square()) * (distances.abs() < 10)
        return bell / math.sqrt(2 * math.pi)


@HeadAttention.register("fnet")
class FourierAttention(DirectAttention):
    """The real part of a Fourier transform over each sentence's own length."""

    drops_weights = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.is_decoder:
            raise InputError(
                "fnet needs the whole sentence's length, which a decoder does not know. Keep it "
                "as module.encoder_attention, and set module.decoder_attention to another type."
            )

    def energies(self, queries: Tensor, keys: Tensor, span: Span) -> Tensor:
        lengths = span.allowed.sum(3, keepdim=True).clamp(min=1)
        turns = (span.query_positions * span.key_positions) % lengths
        real_lengths = lengths.to(wide_type(self.output.weight.dtype))
        return torch.cos(turns / real_lengths * (2 * math.pi)) * real_lengths.rsqrt()
