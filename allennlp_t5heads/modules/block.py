"""One block of either stack. Attribute names are stock AllenNLP's, so its archives load."""

from functools import partial
from typing import Any, Callable, Dict, Optional, Tuple

import torch.nn.functional as F
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from torch import Tensor, nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.dropout import dropout
from allennlp_t5heads.layers.linear import Linear
from allennlp_t5heads.layers.norms import build_norm


def gelu_new(values: Tensor) -> Tensor:
    return F.gelu(values, approximate="tanh")


# The engine numbers them in this order.
ACTIVATIONS: Dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": gelu_new,
    "silu": F.silu,
}


class FeedForward(nn.Module):
    def __init__(self, geometry: Geometry, initialize: bool) -> None:
        super().__init__()
        outer, inner = geometry.hidden_size, geometry.feedforward_size
        self.activation = ACTIVATIONS[geometry.activation]
        self.dropout = geometry.activation_dropout_rate
        self.gated = geometry.gated_feedforward
        if self.gated:
            self.wi_0 = Linear(outer, inner, geometry.bias, initialize)
            self.wi_1 = Linear(outer, inner, geometry.bias, initialize)
        else:
            self.wi = Linear(outer, inner, geometry.bias, initialize)
        self.wo = Linear(inner, outer, geometry.bias, initialize)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gated:
            inner = self.activation(self.wi_0(hidden)) * self.wi_1(hidden)
        else:
            inner = self.activation(self.wi(hidden))
        return self.wo(dropout(inner, self.dropout, self.training))


class Sublayer(nn.Module):
    """A residual connection and its norm, around the module called `name`."""

    def __init__(self, name: str, inner: nn.Module, geometry: Geometry) -> None:
        super().__init__()
        self.add_module(name, inner)
        epsilon = geometry.attention_norm_epsilon if isinstance(inner, HeadAttention) else None
        self.layer_norm = build_norm(geometry, epsilon)
        self.norm_first = geometry.norm_position == "pre"
        self.dropout = geometry.dropout

    def enter(self, hidden: Tensor) -> Tensor:
        """What the inner module reads."""
        return self.layer_norm(hidden) if self.norm_first else hidden

    def leave(self, hidden: Tensor, update: Tensor) -> Tensor:
        """The residual stream with the inner module's output added."""
        hidden = hidden + dropout(update, self.dropout, self.training)
        return hidden if self.norm_first else self.layer_norm(hidden)


class Block(nn.Module):
    def __init__(self, geometry: Geometry, is_decoder: bool, index: int, initialize: bool) -> None:
        super().__init__()
        build = partial(_build_attention, geometry, is_decoder, index, initialize)
        sublayers = [Sublayer("self_attention", build(cross=False), geometry)]
        if is_decoder:
            sublayers.append(Sublayer("enc_dec_attention", build(cross=True), geometry))
        sublayers.append(Sublayer("ff_proj", FeedForward(geometry, initialize), geometry))
        self.layer: Any = nn.ModuleList(sublayers)

    @property
    def self_attention(self) -> HeadAttention:
        return self.layer[0].self_attention

    def forward(
        self,
        hidden: Tensor,
        source: Optional[Tensor],
        bias: Optional[Tensor],
        position_vectors: Optional[Tensor],
        own_site: Site,
        cross_site: Optional[Site],
    ) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
        """Return the new hidden states, this block's own position bias and the probe's sum.

        Whatever needs a gradient is an argument or a result, for gradient checkpointing's sake.
        """
        first, *middle, last = self.layer
        attention = first.self_attention
        own_bias = attention.position_bias(own_site.span)
        bias = bias if own_bias is None else own_bias
        update, penalty = attention.attend(
            first.enter(hidden), own_site, None, bias, position_vectors
        )
        hidden = first.leave(hidden, update)
        for cross in middle:
            update, more = cross.enc_dec_attention.attend(cross.enter(hidden), cross_site, source)
            hidden, penalty = cross.leave(hidden, update), add_penalties(penalty, more)
        update = last.ff_proj(last.enter(hidden))
        return last.leave(hidden, update), own_bias, penalty


def add_penalties(first: Optional[Tensor], second: Optional[Tensor]) -> Optional[Tensor]:
    if first is None or second is None:
        return second if first is None else first
    return first + second


def _build_attention(
    geometry: Geometry, is_decoder: bool, index: int, initialize: bool, cross: bool
) -> HeadAttention:
    key = "decoder_attention" if is_decoder else "encoder_attention"
    site = "cross" if cross else "decoder" if is_decoder else "encoder"
    choice = {"type": "dot_product"} if cross else dict(getattr(geometry, key))
    has_buckets = not cross and (
        geometry.positions == "relative_per_layer"
        or (geometry.positions == "relative" and index == 0)
    )
    buckets = geometry.relative_attention_num_buckets if has_buckets else None
    name = choice.pop("type")
    if name not in HeadAttention.list_available() and "." not in str(name):
        raise InputError(
            f"module.{key}.type is {name!r}, which is not one of "
            f"{', '.join(HeadAttention.list_available())}. If it is your own, name the package "
            "that registers it with --include-package."
        )
    try:
        # A variant receives the settings that its constructor names, and all of the base class's.
        return HeadAttention.by_name(name).from_params(  # type: ignore[attr-defined]
            Params(choice, history=f"model.module.{key}."),
            hidden_size=geometry.hidden_size,
            num_attention_heads=geometry.num_attention_heads,
            attention_head_size=geometry.attention_head_size,
            value_head_size=geometry.value_size,
            dropout=geometry.attention_dropout_rate,
            bias=geometry.bias,
            is_decoder=is_decoder,
            is_cross_attention=cross,
            max_positions=geometry.max_positions,
            layer_index=index,
            heads=geometry.heads_at(site, index),
            initialize=initialize,
            scale_energies=geometry.scale_energies,
            relative_attention_num_buckets=buckets,
            relative_attention_max_distance=geometry.relative_attention_max_distance,
        )
    except (ConfigurationError, TypeError) as error:
        raise InputError(f"module.{key} ({name}): {error}") from error
