"""Finding and counting a model's attentions and heads, and putting new tensors in their place."""

import copy
from typing import Dict, List, Mapping, NamedTuple, Tuple

import torch
from torch import Tensor, nn

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.checkpoints.footprint import cached_values
from allennlp_t5heads.checkpoints.inspection import count_parameters
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import SITES, Geometry
from allennlp_t5heads.layers.lazy import LazyWeights, entries_of
from allennlp_t5heads.layers.precision import FLOAT32_BYTES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

Place = Tuple[str, int]  # an attention's site and layer
Tensors = Dict[str, Tensor]  # one attention's, under names such as "query.weight"

_PATHS = {
    "encoder": "encoder.blocks.{}.layer.0.self_attention",
    "decoder": "decoder.blocks.{}.layer.0.self_attention",
    "cross": "decoder.blocks.{}.layer.1.enc_dec_attention",
}


class Head(NamedTuple):
    site: str
    layer: int
    head: int  # its number before any pruning

    def __str__(self) -> str:
        return f"{self.site}:{self.layer}:{self.head}"


def heads_by_place(geometry: Geometry) -> Dict[Place, List[int]]:
    places = [(site, layer) for site in SITES for layer in range(geometry.num_layers(site))]
    return {place: geometry.heads_at(*place) for place in places}


def all_heads(geometry: Geometry) -> List[Head]:
    return [Head(*place, h) for place, heads in heads_by_place(geometry).items() for h in heads]


def attentions_of(module: EncoderDecoder) -> Dict[Place, HeadAttention]:
    parts = dict(module.named_modules())
    places = heads_by_place(module.geometry)
    return {(site, layer): parts[_PATHS[site].format(layer)] for site, layer in places}


def blank_attentions(geometry: Geometry) -> Dict[Place, HeadAttention]:
    """Attentions with this geometry's shapes and scales, and no weights yet."""
    return attentions_of(EncoderDecoder.from_geometry(geometry, initialize=False))


def stored_attentions(checkpoint: Checkpoint) -> Dict[Place, HeadAttention]:
    """Blank ones, which `tensors_at` has the weights of. A missing or odd tensor is named."""
    return attentions_of(checkpoint.build(device="meta"))


def tensors_at(checkpoint: Checkpoint, place: Place) -> Tensors:
    path, weights = _PATHS[place[0]].format(place[1]) + ".", checkpoint.weights
    return {name[len(path) :]: weights[name] for name in weights if name.startswith(path)}


def with_attentions(
    checkpoint: Checkpoint, geometry: Geometry, changed: Mapping[Place, Tensors]
) -> Checkpoint:
    new = {
        f"{_PATHS[site].format(layer)}.{name}": tensor.contiguous()
        for (site, layer), tensors in changed.items()
        for name, tensor in tensors.items()
    }
    return with_tensors(checkpoint, geometry, new)


def with_tensors(checkpoint: Checkpoint, geometry: Geometry, changed: Tensors) -> Checkpoint:
    weights = LazyWeights({**entries_of(checkpoint.weights), **changed})
    return checkpoint.replace(geometry=geometry, weights=weights)


@torch.no_grad()
def attends_alike(
    old: HeadAttention, old_tensors: Tensors, new: HeadAttention, new_tensors: Tensors
) -> bool:
    """Whether two blank attentions, given these tensors, weigh some random states alike.

    A user's attention may depend on the number or size of its heads in ways that no shape shows.
    """
    if any(new_tensors[name].shape != blank.shape for name, blank in new.state_dict().items()):
        return False
    shape = (1, min(8, old.max_positions), old.hidden_size)
    states = torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def weights_of(blank: HeadAttention, tensors: Tensors) -> Tensor:
        attention = copy.deepcopy(blank).eval()
        for layer in attention.modules():
            for name, blank_weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, nn.Parameter(torch.empty_like(blank_weight, device="cpu")))
        attention.load_state_dict(tensors)
        return attention(states, output_attentions=True).attention_probs

    before, after = weights_of(old, old_tensors), weights_of(new, new_tensors)
    kept = [old.heads.index(head) for head in new.heads]
    return torch.allclose(before[:, kept], after, rtol=1e-3, atol=1e-3)


def unsupported(geometry: Geometry, site: str, operation: str, reason: str) -> InputError:
    kind = "dot_product" if site == "cross" else getattr(geometry, f"{site}_attention")["type"]
    return InputError(f"The {site}'s {kind} attention cannot be {operation}: {reason}")


def sizes_of(checkpoint: Checkpoint) -> Dict[str, int]:
    """What surgery saves. The cache is in float32, for one source token and one output token."""
    geometry, parameters = checkpoint.geometry, count_parameters(checkpoint.weights)
    return {
        "num_heads": len(all_heads(geometry)),
        "head_size": geometry.attention_head_size,
        "value_size": geometry.value_size,
        "encoder_layers": geometry.num_encoder_layers,
        "decoder_layers": geometry.num_decoder_layers,
        "feedforward_size": geometry.feedforward_size,
        "attention_parameters": parameters["attention"],
        "parameters": parameters["total"],
        "cache_bytes": cached_values(checkpoint.build(device="meta")) * FLOAT32_BYTES,
    }
