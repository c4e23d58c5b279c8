"""Fewer layers, and fewer neurons in each feed-forward."""

import re
from functools import partial
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, nn

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.lazy import LazyWeights, entries_of
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.surgery.examples import Examples, progress
from allennlp_t5heads.surgery.heads import Place, Tensors, with_tensors
from allennlp_t5heads.surgery.moments import correction_for_columns
from allennlp_t5heads.surgery.passes import Measured, Sums, finite, warn_if_too_wide
from allennlp_t5heads.surgery.resizing import check_head_sizes, with_head_sizes

_LAYER_SHARE, _LEAST_LAYER_PAIRS = 8, 16  # Each layer's absence is tried on one pair in so many.
_ROUND_SHARE = 8  # One neuron in so many goes before the whole inverse is updated.
_COST_RIDGE = 0.01
_POSITION_BIAS = "relative_attention_bias"
_STACKS = ("encoder", "decoder")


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
) -> Checkpoint:
    """`resize_layers` to `sizes`, and then `resize_heads` to `head_sizes`. None keeps a size."""
    check_head_sizes(checkpoint, *head_sizes)  # before the layers, which take long
    return with_head_sizes(resize_layers(checkpoint, examples, *sizes), examples, *head_sizes)


def resize_layers(
    checkpoint: Checkpoint,
    examples: Examples,
    encoder_layers: Optional[int] = None,
    decoder_layers: Optional[int] = None,
    feedforward_size: Optional[int] = None,
    *,
    refit: bool = True,
) -> Checkpoint:
    """The checkpoint without the layers and neurons that it misses least on the examples."""
    sizes = Sizes.of(checkpoint.geometry, encoder_layers, decoder_layers, feedforward_size)
    width, count = checkpoint.geometry.feedforward_size, sizes.feedforward_size
    if count < width:
        warn_if_too_wide(checkpoint, "feed-forward", width)
    few = next(examples.groups(max(len(examples) // _LAYER_SHARE, _LEAST_LAYER_PAIRS)))
    for stack, depth in zip(_STACKS, sizes):
        if depth < checkpoint.geometry.num_layers(stack):
            checkpoint = with_layers(
                checkpoint, stack, _dearest_layers(checkpoint, few, stack, depth)
            )
    if count == width:
        return checkpoint
    changed, widths = {}, dict.fromkeys(_feedforwards(checkpoint.geometry), width)
    for place, moments in Measured(checkpoint, examples, widths, _watch_neurons):
        name = f"{_path(place)}.wo.weight"
        output = checkpoint.weights[name]
        kept = _dearest_neurons(output, moments["outputs"], count)
        changed.update(_kept_neurons(checkpoint, place, kept))
        if refit:
            changed[name] += correction_for_columns(output, moments, kept)
    return with_tensors(checkpoint, checkpoint.geometry.replace(feedforward_size=count), changed)


def cut_to(checkpoint: Checkpoint, sizes: Sizes) -> Checkpoint:
    """Its first layers and neurons: a model that is good only for timing."""
    for stack, count in zip(_STACKS, sizes):
        checkpoint = with_layers(checkpoint, stack, list(range(count)))
    changed, geometry = {}, checkpoint.geometry.replace(feedforward_size=sizes.feedforward_size)
    for place in _feedforwards(geometry):
        changed.update(_kept_neurons(checkpoint, place, torch.arange(sizes.feedforward_size)))
    return with_tensors(checkpoint, geometry, changed)


def with_layers(checkpoint: Checkpoint, stack: str, kept: List[int]) -> Checkpoint:
    geometry, weights = checkpoint.geometry, {}
    for name, tensor in entries_of(checkpoint.weights).items():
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
    return checkpoint.replace(geometry=geometry.replace(**changes), weights=LazyWeights(weights))


@torch.no_grad()
def _dearest_layers(
    checkpoint: Checkpoint, examples: Examples, stack: str, count: int
) -> List[int]:
    """Remove one at a time, each time the one whose absence raises the loss least."""
    checkpoint = checkpoint.in_memory()  # Every trial is built around the same tensors.
    batches, module = list(examples.batches()), examples.load(checkpoint)
    encoded = [module.encode(*batch.source) if stack == "decoder" else None for batch in batches]
    del module  # A GPU would hold it beside each trial.

    def loss(kept: List[int]) -> float:
        trial = examples.load(with_layers(checkpoint, stack, kept))
        losses = [batch.loss(trial, encoded=own) for batch, own in zip(batches, encoded)]
        return float(finite(torch.stack(losses), checkpoint).sum())

    kept = list(range(checkpoint.geometry.num_layers(stack)))
    rounds = range(len(kept) - count)
    for _ in progress(rounds, f"Choosing the {stack}'s layers", len(rounds)):
        kept = min(([n for n in kept if n != gone] for gone in kept), key=loss)
    return kept


def _feedforwards(geometry: Geometry) -> List[Place]:
    return [(stack, layer) for stack in _STACKS for layer in range(geometry.num_layers(stack))]


def _path(place: Place) -> str:
    stack, layer = place
    return f"{stack}.blocks.{layer}.layer.{1 if stack == 'encoder' else 2}.ff_proj"


def _watch_neurons(module: EncoderDecoder, sums: Sums) -> None:
    def add(total: Dict[str, Any], output_layer: nn.Module, inputs: Any) -> None:
        (neurons,) = inputs  # Shape: [tokens, feedforward_size]
        total["tokens"] += torch.tensor(len(neurons))
        total["outputs"] += neurons.t() @ neurons

    for place, total in sums.items():
        module.get_submodule(f"{_path(place)}.wo").register_forward_pre_hook(partial(add, total))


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


def _kept_neurons(checkpoint: Checkpoint, place: Place, kept: Tensor) -> Tensors:
    path, weights = _path(place), checkpoint.weights
    tensors = {name: weights[name][kept] for name in weights if name.startswith(f"{path}.wi")}
    return {**tensors, f"{path}.wo.weight": weights[f"{path}.wo.weight"].index_select(1, kept)}
