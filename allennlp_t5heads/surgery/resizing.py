"""Giving every head another size.

A head uses only the products of its queries with its keys, and of its values with its output
matrix. A smaller head replaces each product by one of lower rank. That takes a pair of maps,
[2, H, new size, old size]: one for each factor.
"""

from typing import Dict, Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.attention.base import HeadAttention
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import (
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
from allennlp_t5heads.surgery.matching import match_weights
from allennlp_t5heads.surgery.moments import (
    correction,
    measure_moments,
    own_blocks,
    products_by_head,
)
from allennlp_t5heads.surgery.passes import Moments

# The tensors of each product's two factors, with the axis along which their heads lie.
_ENERGY_FACTORS = (
    {"query.weight": 0, "query.bias": 0},
    {"key.weight": 0, "key.bias": 0, "relative_keys.weight": 1},
)
_VALUE_FACTORS = ({"output.weight": 1}, {"value.weight": 0, "value.bias": 0})

_NEW_ROW_SCALE = 0.1  # of the old rows' root mean square
_LARGEST_GROWTH = 16


def resize_heads(
    checkpoint: Checkpoint, examples: Examples, head_size: int, value_size: Optional[int] = None
) -> Checkpoint:
    """The checkpoint with queries and keys of `head_size`, and values of `value_size` or the same.

    A size that stays or grows is exact, and does not use the examples.
    """
    check_head_sizes(checkpoint, head_size, value_size)
    return with_head_sizes(checkpoint, examples, head_size, value_size)


def with_head_sizes(
    checkpoint: Checkpoint, examples: Examples, head_size: Optional[int], value_size: Optional[int]
) -> Checkpoint:
    """For sizes that have passed `check_head_sizes`."""
    after = _resized(checkpoint.geometry, head_size, value_size)
    if after == checkpoint.geometry:
        return checkpoint
    attentions, head_size = stored_attentions(checkpoint), after.attention_head_size
    starts, values = _fitted(checkpoint, examples, after)
    energy_maps = match_weights(checkpoint, examples, starts, head_size) if starts else {}

    changed, generator = {}, torch.Generator().manual_seed(0)
    for place, new in blank_attentions(after).items():
        old, stored = attentions[place], tensors_at(checkpoint, place)
        tensors = changed[place] = _rescaled(old, {**stored, **values.pop(place, {})}, new)
        if place in energy_maps:
            _apply(tensors, _ENERGY_FACTORS, _balanced(energy_maps[place]))
        _grow(tensors, _ENERGY_FACTORS, len(old.heads), head_size, generator)
        _grow(tensors, _VALUE_FACTORS, len(old.heads), after.value_size, generator)
    return with_attentions(checkpoint, after, changed)


def _fitted(
    checkpoint: Checkpoint, examples: Examples, after: Geometry
) -> Tuple[Dict[Place, Tensor], Dict[Place, Tensors]]:
    """Where they shrink: the maps that queries and keys start from, and the values' new tensors."""
    before, heads = checkpoint.geometry, heads_by_place(checkpoint.geometry)
    keys_shrink = after.attention_head_size < before.attention_head_size
    values_shrink = after.value_size < before.value_size
    if not (keys_shrink or values_shrink):
        return {}, {}
    starts, values = {}, {}
    for place, moments in measure_moments(checkpoint, examples, heads, values_shrink, keys_shrink):
        stored = tensors_at(checkpoint, place)
        if "queries" in moments:
            starts[place] = _energy_maps(stored, moments)
        if values_shrink:
            values[place] = _smaller_values(stored, moments, len(heads[place]), after.value_size)
    return starts, values


def _resized(geometry: Geometry, head_size: Optional[int], value_size: Optional[int]) -> Geometry:
    if head_size is None and value_size is None:
        return geometry
    head_size = geometry.attention_head_size if head_size is None else head_size
    own_size = None if value_size == head_size else value_size
    return geometry.replace(attention_head_size=head_size, value_head_size=own_size)


def check_head_sizes(
    checkpoint: Checkpoint, head_size: Optional[int], value_size: Optional[int]
) -> None:
    """Refuses sizes that this model's attentions cannot be given."""
    before, attentions = checkpoint.geometry, stored_attentions(checkpoint)
    after = _resized(before, head_size, value_size)
    size, largest = before.attention_head_size, _LARGEST_GROWTH * before.hidden_size
    if max(after.attention_head_size, after.value_size) > largest:
        raise InputError(f"A head of this model can have a size of at most {largest}.")
    for (site, _), old in attentions.items():
        if old.gated and after.value_size != before.value_size:
            reason = (
                "its values pass through a GELU, a norm and a gate, which no other size can "
                f"imitate. Add --value-size {before.value_size} to resize queries and keys alone."
            )
            raise unsupported(before, site, "given another value size", reason)
    if after.attention_head_size == size:
        return
    # A trial: stretch the queries, shrink the keys to match, reverse both, and double the size.
    stretches = torch.linspace(0.5, 2, size)
    maps = torch.eye(2 * size, size).flip(0) * torch.stack([stretches, 1 / stretches])[:, None]
    trial = before.replace(attention_head_size=2 * size, value_head_size=before.value_size)
    for (site, layer), new in blank_attentions(trial).items():
        old, stored = attentions[site, layer], tensors_at(checkpoint, (site, layer))
        tensors = _rescaled(old, stored, new)
        _apply(tensors, _ENERGY_FACTORS, maps.unsqueeze(1).expand(-1, len(old.heads), -1, -1))
        if not attends_alike(old, stored, new, tensors):
            reason = (
                "its weights depend on the head size by more than the products of queries and "
                f"keys. Give --head-size {size} and --value-size to resize the values alone."
            )
            raise unsupported(before, site, "given another head size", reason)


def _rescaled(old: HeadAttention, stored: Tensors, new: HeadAttention) -> Tensors:
    """The old tensors, making up for a scale of the energies that depends on the head size."""
    ratio = old.scale / new.scale if old.softmax else 1.0
    scaled = (*_ENERGY_FACTORS[0], "stored_energies")
    return {name: t * ratio if name in scaled else t for name, t in stored.items()}


def _energy_maps(stored: Tensors, moments: Moments) -> Tensor:
    keys = moments.get("keys", torch.zeros_like(moments["queries"])) / moments["tokens"]
    table = stored.get("relative_keys.weight")
    if table is not None:  # Its rows are keys too, one for each offset.
        keys = keys + products_by_head(table - table.mean(0), len(keys)) / len(table)
    return _ordered_maps(moments["queries"] / moments["tokens"], keys)


def _smaller_values(stored: Tensors, moments: Moments, heads: int, size: int) -> Tensors:
    tensors = {name: stored[name] for axes in _VALUE_FACTORS for name in axes if name in stored}
    old_output = tensors["output.weight"]
    outputs = own_blocks(moments["outputs"], heads) / moments["tokens"]
    maps = _ordered_maps(products_by_head(old_output.double(), heads), outputs)
    maps = _balanced(maps[:, :, :size])
    _apply(tensors, _VALUE_FACTORS, maps)
    lost = old_output - _mapped(tensors["output.weight"], 1, maps[1].mT)
    tensors["output.weight"] += correction(lost, moments, lambda rows: _mapped(rows, 1, maps[1]))
    return tensors


def _ordered_maps(first: Tensor, second: Tensor) -> Tensor:
    """Maps [2, H, size, size] that keep the dot product of two vectors with these moments.

    Their first r rows give the product of rank r with the least squared error.
    """
    variances, directions = torch.linalg.eigh(torch.stack([first, second]))
    floor = 1e-7 * variances.amax(2, keepdim=True) + 1e-20  # float32 sums know nothing below it
    spreads = variances.maximum(floor).sqrt().unsqueeze(2)
    roots, whitening = directions * spreads, (directions / spreads).mT
    left, strengths, right = torch.linalg.svd(roots[0].mT @ roots[1])
    return (strengths.sqrt().unsqueeze(2) * torch.stack([left.mT, right]) @ whitening).float()


def _balanced(maps: Tensor) -> Tensor:
    """The same product by rows of equal length, which keeps the weights at their usual scales."""
    lengths = maps.norm(dim=3, keepdim=True)
    return maps * (lengths.flip(0) / lengths).sqrt()


def _apply(tensors: Tensors, factors: tuple, maps: Tensor) -> None:
    for axes, factor_maps in zip(factors, maps):
        for name in axes.keys() & tensors.keys():
            tensors[name] = _mapped(tensors[name], axes[name], factor_maps)


def _mapped(tensor: Tensor, axis: int, maps: Tensor) -> Tensor:
    """`tensor` with each head's part of an axis multiplied by its map [H, new size, old size]."""
    by_head = tensor.movedim(axis, -1).unflatten(-1, (len(maps), -1))
    mapped = torch.einsum("...ho,hno->...hn", by_head, maps.to(tensor.dtype))
    return mapped.flatten(-2).movedim(-1, axis)


def _grow(
    tensors: Tensors, factors: tuple, heads: int, size: int, generator: torch.Generator
) -> None:
    """Extend one factor by zeros, which is exact, and the other by noise, so that both learn."""
    for axes, noise in zip(factors, (0, _NEW_ROW_SCALE)):
        for name in filter(tensors.__contains__, axes):
            by_head = tensors[name].movedim(axes[name], -1).unflatten(-1, (heads, -1))
            added = torch.randn(*by_head.shape[:-1], size - by_head.size(-1), generator=generator)
            grown = torch.cat([by_head, added * noise * by_head.square().mean().sqrt()], -1)
            tensors[name] = grown.flatten(-2).movedim(-1, axes[name]).contiguous()
