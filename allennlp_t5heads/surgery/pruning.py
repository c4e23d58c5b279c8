"""How much each head matters, and removing those that matter least."""

import math
from collections import defaultdict
from typing import Any, Dict, Iterable, List, Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import SITES, Geometry
from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import (
    Head,
    Place,
    Tensors,
    attends_alike,
    blank_attentions,
    heads_by_place,
    stored_attentions,
    tensors_at,
    unsupported,
    with_attentions,
)
from allennlp_t5heads.surgery.moments import (
    correction_for_columns,
    inverse_scales,
    measure_moments,
    own_blocks,
    products_by_head,
)
from allennlp_t5heads.surgery.passes import Measured, Moments, finite, output_gradients

Kept = Dict[Place, List[int]]

_ROUND_SHARE = 1 / 16  # of the heads, removed before the gradients are measured again
_ROUND_PAIRS = 64
_COST_RIDGE = 0.01


def rank_heads(checkpoint: Checkpoint, examples: Examples) -> Dict[Head, float]:
    """Each head's importance, the most important first.

    Imagine a gate of 1 on the head's output, one gate for each example. The importance is the sum
    over the examples of the squared gradient of their loss with respect to that gate.
    """
    heads = heads_by_place(checkpoint.geometry)
    sums: Dict[Place, Any] = defaultdict(float)
    for record, gradient in output_gradients(checkpoint, examples, "Ranking"):
        by_token = (record.joined.detach() * gradient).view_as(record.outputs).sum(2)
        by_example = record.queries.pad(by_token).sum(1)  # Shape: [B, H]
        sums[record.site, record.layer] += by_example.square().sum(0)
    importances = [
        (Head(*place, head), importance)
        for place in heads
        for head, importance in zip(heads[place], finite(sums[place], checkpoint).tolist())
    ]
    return dict(sorted(importances, key=lambda entry: -entry[1]))


def prune_heads(
    checkpoint: Checkpoint,
    examples: Examples,
    fraction: Optional[float] = None,
    heads: Optional[Iterable[Tuple[str, int, int]]] = None,
) -> Checkpoint:
    """The checkpoint without the `fraction` of its heads that it misses least, or without `heads`.

    A head is a site, a layer and the number that it had before any pruning.
    """
    if (fraction is None) == (heads is None):
        raise InputError("Give either a fraction of the heads to remove, or a list of them.")
    geometry = checkpoint.geometry
    present, kept = heads_by_place(geometry), _without(geometry, heads or ())
    if fraction is None:
        changing = [place for place in kept if kept[place] != present[place]]
        if not changing:
            raise InputError("The list of heads to remove is empty.")
        _check_prunable(checkpoint, kept)
        return _cut(checkpoint, kept, measure_moments(checkpoint, examples, changing))
    rounds = _round_sizes(kept, fraction)
    _check_prunable(checkpoint, {place: own[-1:] for place, own in kept.items()})
    pruned, measured = checkpoint, measure_moments(checkpoint, examples, present)
    for number, (count, sample) in enumerate(zip(rounds, examples.groups(_ROUND_PAIRS)), start=1):
        sensitivities = _sensitivities(pruned, sample, f"Round {number} of {len(rounds)}")
        del pruned  # Each round refits the original, so this one's tensors can make room.
        kept = _without_cheapest(count, kept, geometry, measured, sensitivities)
        pruned = _cut(checkpoint, kept, measured)
    return pruned


def _without(geometry: Geometry, heads: Iterable[Tuple[str, int, int]]) -> Kept:
    present, kept = heads_by_place(geometry), heads_by_place(geometry)
    for site, layer, number in heads:
        missing = f"There is no head {Head(site, layer, number)}"
        if site not in SITES:
            raise InputError(f"{missing}: the sites are {', '.join(SITES)}.")
        if (site, layer) not in present:
            raise InputError(f"{missing}: the layers are 0 to {geometry.num_layers(site) - 1}.")
        if number not in present[site, layer]:
            numbers = ", ".join(map(str, present[site, layer]))
            raise InputError(f"{missing}: that attention has the heads {numbers}.")
        kept[site, layer] = [head for head in kept[site, layer] if head != number]
        if not kept[site, layer]:
            raise InputError(f"That would empty {site} layer {layer}. Keep one of its heads.")
    return kept


def _round_sizes(present: Kept, fraction: float) -> List[int]:
    """How many heads each round removes."""
    total = sum(map(len, present.values()))
    most = total - len(present)
    if not 0 < fraction <= 1:
        raise InputError(f"The fraction is {fraction}, but must lie between 0 and 1, such as 0.25.")
    count = round(fraction * total)
    if count == 0:
        raise InputError(f"A fraction of {fraction} is none of the {total} heads. Give more.")
    if count > most:
        raise InputError(
            f"A fraction of {fraction} is {count} of the {total} heads, which would empty an "
            f"attention. Each of the {len(present)} keeps one head, so at most {most} can go: "
            f"a fraction of {math.floor(100 * most / total) / 100}."
        )
    size = math.ceil(total * _ROUND_SHARE)
    return [min(size, count - done) for done in range(0, count, size)]


def _check_prunable(checkpoint: Checkpoint, kept: Kept) -> None:
    geometry, attentions = checkpoint.geometry, stored_attentions(checkpoint)
    for place, new in blank_attentions(_keeping(geometry, kept)).items():
        old, tensors = attentions[place], tensors_at(checkpoint, place)
        if not attends_alike(old, tensors, new, _sliced(old, tensors, new)):
            reason = (
                "its heads attend differently once others are gone. Let it take their numbers "
                "from self.heads, and keep each per-head tensor along one axis."
            )
            raise unsupported(geometry, place[0], "pruned", reason)


def _sensitivities(pruned: Checkpoint, examples: Examples, description: str) -> Dict[Place, Tensor]:
    """How the loss curves with each head's output: its gradient's products, [H, dv, dv]."""
    sums: Dict[Place, Any] = defaultdict(float)
    for record, gradient in output_gradients(pruned, examples, description):
        sums[record.site, record.layer] += products_by_head(gradient, len(record.heads))
    return {place: finite(total, pruned) for place, total in sums.items()}


def _without_cheapest(
    count: int,
    current: Kept,
    original: Geometry,
    measured: Measured,
    sensitivities: Dict[Place, Tensor],
) -> Kept:
    """Remove one head at a time, so that two heads cannot each count on the other to stand in."""
    queues = {}
    for place, moments in measured:
        columns = _columns(original.heads_at(*place), current[place], original.value_size)
        outputs = moments["outputs"][columns][:, columns] / moments["tokens"]
        queues[place] = _removals(outputs, sensitivities[place], current[place], count)
    kept = {place: list(heads) for place, heads in current.items()}
    for _ in range(count):
        place = min(filter(queues.get, kept), key=lambda place: queues[place][0][0])
        kept[place].remove(queues[place].pop(0)[1])
    return kept


def _removals(
    outputs: Tensor, sensitivities: Tensor, heads: List[int], most: int
) -> List[Tuple[float, int]]:
    """The order in which an attention would lose its heads but one: each one's cost and number.

    The cost is the loss that a removal adds after refitting, to second order. Refitting restores
    the part of a head's output that the other heads predict. The products of the remainder are the
    inverse of the head's own block in the inverse of `outputs`.
    """
    size, scales = sensitivities.size(1), inverse_scales(outputs)
    inverse = (scales * outputs * scales.t() + _COST_RIDGE * torch.eye(len(outputs))).inverse()
    spreads = outputs.diagonal().sqrt().view(-1, size, 1)
    weights = spreads * spreads.mT * sensitivities  # Shape: [H, dv, dv]
    left, removals = list(range(len(heads))), []
    for _ in range(min(most, len(heads) - 1)):
        remainders = own_blocks(inverse, len(heads))[left].inverse()
        costs = (remainders * weights[left]).sum((1, 2))
        cheapest = int(costs.argmin())
        gone = left.pop(cheapest)
        removals.append((float(costs[cheapest]), heads[gone]))
        # This leaves the inverse of the products of the other heads, with zeros for this one.
        rows = inverse[gone * size : (gone + 1) * size].clone()
        inverse.addmm_(rows.t(), remainders[cheapest] @ rows, alpha=-1)
    return removals


def _cut(checkpoint: Checkpoint, kept: Kept, measured: Measured) -> Checkpoint:
    geometry = _keeping(checkpoint.geometry, kept)
    old, new = stored_attentions(checkpoint), blank_attentions(geometry)
    changed = {
        place: _refitted(old[place], tensors_at(checkpoint, place), new[place], moments)
        for place, moments in measured
        if new[place].heads != old[place].heads
    }
    return with_attentions(checkpoint, geometry, changed)


def _keeping(geometry: Geometry, kept: Kept) -> Geometry:
    layers = {site: [kept[site, n] for n in range(geometry.num_layers(site))] for site in SITES}
    return geometry.replace(kept_heads=layers)


def _sliced(old: HeadAttention, stored: Tensors, new: HeadAttention) -> Tensors:
    """The kept heads' part of each tensor. The axis that is shorter in `new` runs over heads."""
    tensors, blanks = dict(stored), new.state_dict()
    for name, tensor in tensors.items():
        for axis, (length, new_length) in enumerate(zip(tensor.shape, blanks[name].shape)):
            if length != new_length:
                columns = _columns(old.heads, new.heads, length // len(old.heads))
                tensors[name] = tensors[name].index_select(axis, columns)
    return tensors


def _refitted(old: HeadAttention, stored: Tensors, new: HeadAttention, moments: Moments) -> Tensors:
    tensors = _sliced(old, stored, new)
    columns = _columns(old.heads, new.heads, old.value_head_size)
    tensors["output.weight"] += correction_for_columns(stored["output.weight"], moments, columns)
    if old.gated:
        # The norm spans all heads. Its gain and offset give the kept ones their usual level back.
        kept = moments["normed values"][:, _columns(old.heads, new.heads, 1)]
        mean, square = (kept.mean(1) / moments["tokens"]).tolist()
        tensors["value_norm.bias"] += tensors["value_norm.weight"] * mean
        tensors["value_norm.weight"] *= math.sqrt(max(square - mean**2, 0))
    return tensors


def _columns(heads: List[int], kept: List[int], size: int) -> Tensor:
    """Where the `kept` heads lie on an axis that gives each of `heads` this size."""
    starts = torch.tensor([heads.index(head) for head in kept]) * size
    return (starts.unsqueeze(1) + torch.arange(size)).flatten()
