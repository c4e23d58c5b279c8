"""Fewer layers, and fewer neurons in each feed-forward."""

import re
from collections import defaultdict
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, nn

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.modules.block import FeedForward
from allennlp_t5heads.surgery.examples import Examples, progress
from allennlp_t5heads.surgery.moments import Moments, correction, finite
from allennlp_t5heads.surgery.resizing import resize_heads

_LAYER_SHARE, _LEAST_LAYER_PAIRS = 8, 16  # Each layer's absence is tried on one pair in so many.
_ROUND_SHARE = 8  # One neuron in so many goes before the whole inverse is updated.
_COST_RIDGE = 0.01
_POSITION_BIAS = "relative_attention_bias"


class Sizes(NamedTuple):
    encoder_layers: int
    decoder_layers: int
    feedforward_size: int

    @classmethod
    def of(cls, geometry: Geometry, *asked: Optional[int]) -> "Sizes":
        """The geometry's own, under those `asked` for, which may only be smaller."""
        own = [geometry.num_encoder_layers, geometry.num_decoder_layers, geometry.feedforward_size]
        for index, (name, size) in enumerate(zip(cls._fields, asked)):
            if size is not None and not 1 <= size <= own[index]:
                raise InputError(
                    f"--{name.replace('_', '-')} is {size}, but the model has {own[index]}, and "
                    f"this size can only shrink. Give 1 to {own[index]}."
                )
            own[index] = size or own[index]
        return cls(*own)

    def __str__(self) -> str:
        return "{} encoder and {} decoder layer(s), with a feed-forward of {:,}".format(*self)


def resize(
    checkpoint: Checkpoint,
    examples: Examples,
    sizes: Sequence[Optional[int]],
    head_sizes: Sequence[Optional[int]],
    refit: bool = True,
) -> Checkpoint:
    """`resize_layers` to `sizes`, and then `resize_heads` to `head_sizes`. None keeps a size."""
    (encoder, decoder, width), (head_size, value_size) = sizes, head_sizes
    checkpoint = resize_layers(checkpoint, examples, encoder, decoder, width, refit)
    if not any(head_sizes):
        return checkpoint
    head_size = head_size or checkpoint.geometry.attention_head_size
    return resize_heads(checkpoint, examples, head_size, value_size)


def resize_layers(
    checkpoint: Checkpoint,
    examples: Examples,
    encoder_layers: Optional[int] = None,
    decoder_layers: Optional[int] = None,
    feedforward_size: Optional[int] = None,
    refit: bool = True,
) -> Checkpoint:
    """The checkpoint without the layers and neurons that it misses least on the examples."""
    sizes = Sizes.of(checkpoint.geometry, encoder_layers, decoder_layers, feedforward_size)
    few = next(examples.groups(max(len(examples) // _LAYER_SHARE, _LEAST_LAYER_PAIRS)))
    for stack, count in zip(("encoder", "decoder"), sizes):
        if count < checkpoint.geometry.num_layers(stack):
            checkpoint = _fewer_layers(checkpoint, few, stack, count)
    if sizes.feedforward_size == checkpoint.geometry.feedforward_size:
        return checkpoint
    weights = dict(checkpoint.weights)
    for path, moments in _neuron_moments(checkpoint, examples).items():
        output = weights[f"{path}.wo.weight"]
        kept = _dearest_neurons(output, moments["outputs"], sizes.feedforward_size)
        _keep_neurons(weights, path, kept)
        if refit:
            lost = output.index_fill(1, kept, 0)
            weights[f"{path}.wo.weight"] += correction(lost, moments, lambda m, k=kept: m[:, k])  # type: ignore[misc]
    geometry = checkpoint.geometry.replace(feedforward_size=sizes.feedforward_size)
    return checkpoint.replace(geometry=geometry, weights=weights)


def cut_to(checkpoint: Checkpoint, sizes: Sizes) -> Checkpoint:
    """Its first layers and neurons: a model that is good only for timing."""
    for stack, count in zip(("encoder", "decoder"), sizes):
        checkpoint = with_layers(checkpoint, stack, list(range(count)))
    weights = dict(checkpoint.weights)
    for path in _feedforwards(checkpoint.build()):
        _keep_neurons(weights, path, torch.arange(sizes.feedforward_size))
    geometry = checkpoint.geometry.replace(feedforward_size=sizes.feedforward_size)
    return checkpoint.replace(geometry=geometry, weights=weights)


def with_layers(checkpoint: Checkpoint, stack: str, kept: List[int]) -> Checkpoint:
    geometry, weights = checkpoint.geometry, {}
    for name, tensor in checkpoint.weights.items():
        found = re.fullmatch(rf"{stack}\.blocks\.(\d+)\.(.*)", name)
        # Where the layers share a position bias, it belongs to whichever comes first.
        if not found or (geometry.positions == "relative" and _POSITION_BIAS in name):
            weights[name] = tensor
        elif int(found[1]) in kept:
            weights[f"{stack}.blocks.{kept.index(int(found[1]))}.{found[2]}"] = tensor
    heads = {
        site: [layers[n] for n in kept] if (site == "encoder") == (stack == "encoder") else layers
        for site, layers in (geometry.kept_heads or {}).items()
    }
    changes = {f"num_{stack}_layers": len(kept), "kept_heads": heads or None}
    return checkpoint.replace(geometry=geometry.replace(**changes), weights=weights)


@torch.no_grad()
def _fewer_layers(checkpoint: Checkpoint, examples: Examples, stack: str, count: int) -> Checkpoint:
    """Remove one at a time, each time the one whose absence raises the loss least."""
    batches, module = list(examples.batches()), examples.load(checkpoint)
    encoded = [module.encode(*batch.source) if stack == "decoder" else None for batch in batches]

    def loss(kept: List[int]) -> float:
        trial = examples.load(with_layers(checkpoint, stack, kept))
        losses = [batch.loss(trial, encoded=own) for batch, own in zip(batches, encoded)]
        return float(finite(torch.stack(losses), checkpoint).sum())

    kept = list(range(checkpoint.geometry.num_layers(stack)))
    rounds = range(len(kept) - count)
    for _ in progress(rounds, f"Choosing the {stack}'s layers", len(rounds)):
        kept = min(([n for n in kept if n != gone] for gone in kept), key=loss)
    return with_layers(checkpoint, stack, kept)


def _feedforwards(module: nn.Module) -> Dict[str, FeedForward]:
    return {path: part for path, part in module.named_modules() if isinstance(part, FeedForward)}


@torch.no_grad()
def _neuron_moments(checkpoint: Checkpoint, examples: Examples) -> Dict[str, Moments]:
    module = examples.load(checkpoint)
    sums: Dict[nn.Module, Dict[str, Any]] = defaultdict(lambda: defaultdict(float))

    def add(output_layer: nn.Module, inputs: Any) -> None:
        (neurons,) = inputs  # Shape: [tokens, feedforward_size]
        sums[output_layer]["tokens"] += torch.tensor(len(neurons))
        sums[output_layer]["outputs"] += neurons.t() @ neurons

    for part in _feedforwards(module).values():
        part.wo.register_forward_pre_hook(add)
    for batch in examples.batches("Measuring"):
        batch.decode(module)
    return {
        path: {name: finite(total, checkpoint) for name, total in sums.pop(part.wo).items()}
        for path, part in _feedforwards(module).items()
    }


def _dearest_neurons(output: Tensor, products: Tensor, count: int) -> Tensor:
    """Removing neuron j, and refitting the others, costs ‖output[:, j]‖² / products⁻¹[j, j]."""
    output, kept = output.double(), torch.arange(len(products))
    ridge = _COST_RIDGE * products.diagonal().mean().clamp(min=1e-20)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(products + ridge * torch.eye(len(kept))))
    while len(kept) > count:
        going = min(max(len(kept) // _ROUND_SHARE, 1), len(kept) - count)
        pool = (output.square().sum(0) / inverse.diagonal()).argsort()[: 2 * going]
        gone = pool[_cheapest(output[:, pool], inverse[pool][:, pool], going)]
        rest = torch.ones_like(kept).index_fill(0, gone, 0).nonzero().flatten()
        shift = torch.linalg.solve(inverse[gone][:, gone], inverse[gone][:, rest])
        output = output[:, rest] - output[:, gone] @ shift
        inverse, kept = inverse[rest][:, rest] - inverse[rest][:, gone] @ shift, kept[rest]
    return kept


def _cheapest(output: Tensor, inverse: Tensor, count: int) -> List[int]:
    """One at a time, so that two neurons cannot each count on the other to stand in."""
    gone: List[int] = []
    for _ in range(count):
        costs = output.square().sum(0) / inverse.diagonal()
        costs[gone] = torch.inf
        gone.append(int(costs.argmin()))
        shift = inverse[gone[-1]] / inverse[gone[-1], gone[-1]]
        for matrix in (output, inverse):
            matrix.addr_(matrix[:, gone[-1]].clone(), shift, alpha=-1)
    return gone


def _keep_neurons(weights: Dict[str, Tensor], path: str, kept: Tensor) -> None:
    for name in [name for name in weights if name.startswith(f"{path}.wi")]:
        weights[name] = weights[name][kept]
    weights[f"{path}.wo.weight"] = weights[f"{path}.wo.weight"].index_select(1, kept)
