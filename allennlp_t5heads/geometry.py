"""Everything that distinguishes one encoder-decoder from another, as one frozen value."""

import dataclasses
import difflib
from typing import Any, Dict, List, Mapping, Optional

from allennlp_t5heads.errors import InputError

SITES = ("encoder", "decoder", "cross")
ACTIVATIONS = ("relu", "gelu", "gelu_new", "silu")

_CHOICES = {
    "activation": ACTIVATIONS,
    "norm": ("rms", "layer"),
    "norm_position": ("pre", "post"),
    "positions": ("relative", "relative_per_layer", "sinusoidal", "learned"),
}
_RATES = ("dropout", "attention_dropout", "activation_dropout")
_TOKEN_IDS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")


def _dot_product() -> Dict[str, Any]:
    return {"type": "dot_product"}


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The keys of a config's `module` block. The defaults are t5-small's."""

    vocab_size: int = 32128
    hidden_size: int = 512
    num_attention_heads: int = 8
    attention_head_size: int = 64
    value_head_size: Optional[int] = None  # None: attention_head_size
    feedforward_size: int = 2048
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6

    encoder_attention: Dict[str, Any] = dataclasses.field(default_factory=_dot_product)
    decoder_attention: Dict[str, Any] = dataclasses.field(default_factory=_dot_product)

    activation: str = "relu"  # "gelu" is exact, "gelu_new" its tanh approximation
    gated_feedforward: bool = False
    bias: bool = False
    norm: str = "rms"
    norm_position: str = "pre"
    norm_epsilon: float = 1e-6
    attention_norm_epsilon: Optional[float] = None  # None: norm_epsilon

    positions: str = "relative"  # one bucket table a stack; umT5 has one in every layer
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    max_positions: int = 128  # rows of a learned position table, where there is one

    tie_word_embeddings: bool = True  # the decoder's embeddings and the output matrix
    scale_output: bool = True  # the decoder's output, by hidden_size ** -0.5
    scale_embeddings: bool = False  # by hidden_size ** 0.5
    scale_energies: bool = False  # dot products, by attention_head_size ** -0.5

    dropout: float = 0.1
    attention_dropout: Optional[float] = None  # None: dropout
    activation_dropout: Optional[float] = None  # None: dropout

    pad_token_id: int = 0
    eos_token_id: int = 1
    decoder_start_token_id: int = 0

    share_embeddings: bool = True  # between the encoder and the decoder
    # For a site, the numbers of the heads that each layer keeps. A site left out keeps them all.
    kept_heads: Optional[Dict[str, List[List[int]]]] = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if field.name.endswith("_attention") and isinstance(value, (str, Mapping)):
                block = {"type": value} if isinstance(value, str) else {**_dot_product(), **value}
                object.__setattr__(self, field.name, block)
                continue
            if field.name == "kept_heads":
                object.__setattr__(self, field.name, self._checked_heads(value))
                continue
            wanted = self._unmet_requirement(field, value)
            if wanted:
                raise InputError(f"module.{field.name} is {value!r}, but must be {wanted}.")

    def _unmet_requirement(self, field: dataclasses.Field, value: Any) -> Optional[str]:
        is_number = type(value) in (int, float)
        if field.name in _CHOICES:
            met, wanted = value in _CHOICES[field.name], "one of " + ", ".join(_CHOICES[field.name])
        elif field.name.endswith("_attention"):
            met, wanted = False, 'a block such as {"type": "dot_product"}'
        elif field.name in _RATES:
            met, wanted = is_number and 0 <= value < 1, "at least 0 and below 1"
        elif field.name in _TOKEN_IDS:
            met = type(value) is int and 0 <= value < self.vocab_size
            wanted = f"a token id below vocab_size ({self.vocab_size})"
        elif field.name.endswith("epsilon"):
            met, wanted = is_number and value > 0, "a positive number"
        elif field.name == "relative_attention_num_buckets":
            met, wanted = type(value) is int and value >= 4, "a whole number, at least 4"
        elif field.name == "relative_attention_max_distance":
            half = self.relative_attention_num_buckets // 2
            met = type(value) is int and value > half
            wanted = f"a whole number above half of relative_attention_num_buckets ({half})"
        elif field.type is bool:
            met, wanted = type(value) is bool, "true or false"
        else:
            met, wanted = type(value) is int and value > 0, "a positive whole number"
        return None if met else wanted

    def _checked_heads(self, sites: Any) -> Optional[Dict[str, List[List[int]]]]:
        """Each layer's heads in order, for the sites that have lost any."""
        if not isinstance(sites, Mapping) or not set(sites) <= set(SITES):
            raise InputError(
                f"module.kept_heads is {sites!r}, but must be a block with the keys "
                f"{', '.join(SITES)}, or some of them."
            )
        every_head = list(range(self.num_attention_heads))
        for site, layers in sites.items():
            if not isinstance(layers, (list, tuple)) or len(layers) != self.num_layers(site):
                raise InputError(
                    f"module.kept_heads.{site} is {layers!r}, but must have a list of heads for "
                    f"each of the {self.num_layers(site)} layers."
                )
            for layer, heads in enumerate(layers):
                is_list = isinstance(heads, (list, tuple)) and set(map(type, heads)) == {int}
                if not is_list or len(set(heads) & set(every_head)) != len(heads):
                    raise InputError(
                        f"module.kept_heads.{site}[{layer}] is {heads!r}, but must list one or "
                        f"more different heads from 0 to {every_head[-1]}."
                    )
        ordered = {site: [sorted(heads) for heads in layers] for site, layers in sites.items()}
        pruned = [site for site in ordered if any(heads != every_head for heads in ordered[site])]
        return {site: ordered[site] for site in pruned} or None

    def num_layers(self, site: str) -> int:
        return self.num_encoder_layers if site == "encoder" else self.num_decoder_layers

    def heads_at(self, site: str, layer: int) -> List[int]:
        """The heads of one attention, by the numbers that they had before any pruning."""
        if self.kept_heads is None or site not in self.kept_heads:
            return list(range(self.num_attention_heads))
        return list(self.kept_heads[site][layer])

    @property
    def token_ids(self) -> Dict[str, int]:
        return {key: getattr(self, key) for key in _TOKEN_IDS}

    @property
    def has_t5_attention(self) -> bool:
        return self.encoder_attention["type"] == self.decoder_attention["type"] == "dot_product"

    @property
    def value_size(self) -> int:
        """The size of one head's values."""
        return self.value_head_size or self.attention_head_size

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def activation_dropout_rate(self) -> float:
        return self.dropout if self.activation_dropout is None else self.activation_dropout

    @classmethod
    def from_dict(cls, keys: Mapping[str, Any]) -> "Geometry":
        known = [field.name for field in dataclasses.fields(cls)]
        for key in keys:
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"The keys: {', '.join(known)}."
                raise InputError(f"module.{key} is not a setting. {hint}")
        return cls(**keys)

    def to_dict(self) -> Dict[str, Any]:
        return dataclasses.asdict(self)

    def replace(self, **changes: Any) -> "Geometry":
        return self.from_dict({**self.to_dict(), **changes})
