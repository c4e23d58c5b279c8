"""Sums over a model's activations, which are never kept, and least squares on those sums."""

from functools import partial
from typing import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import Place, stored_attentions
from allennlp_t5heads.surgery.passes import Measured, Moments, Sums, warn_if_too_wide

_LEAST_TOKENS = 4  # for each of a head's dimensions
_RIDGES = torch.logspace(-5, 2, 15, dtype=torch.float64).unsqueeze(1)
# Tokens of one sentence resemble each other, so each counts as half an independent one.
_TOKENS_PER_SAMPLE = 2


def measure_moments(
    checkpoint: Checkpoint,
    examples: Examples,
    places: Iterable[Place],
    with_outputs: bool = True,
    with_energies: bool = False,
) -> Measured:
    """An attention's moments are:

    "tokens"        []                how many queries there were
    "outputs"       [H · dv, H · dv]  products of what the output projection reads, if asked for
    "queries"       [H, dk, dk]       products of the queries, if asked for
    "keys"          [H, dk, dk]       products of the keys, if asked for
    "normed values" [2, H]            in a gated attention, their means and mean squares
    """
    _require_enough(checkpoint, examples)
    attentions = stored_attentions(checkpoint)
    widths = {place: attentions[place].output.in_features * with_outputs for place in places}
    gated = {place for place in widths if attentions[place].gated}
    warn_if_too_wide(checkpoint, "attention", max(widths.values()))

    def add(sums: Sums, record: HeadRecord) -> None:
        total = sums.get((record.site, record.layer))
        if total is None:
            return
        queries, keys, values = record.projected
        total["tokens"] += torch.tensor(len(record.joined))
        if with_outputs:
            total["outputs"] += record.joined.t() @ record.joined
        if with_energies and queries is not None:
            total["queries"] += products_by_head(queries.flatten(1), len(record.heads))
        if with_energies and keys is not None:
            # A softmax cannot see what all the keys of a sentence have in common.
            rows = _centred(keys.flatten(1), record.keys) if record.softmax else keys.flatten(1)
            total["keys"] += products_by_head(rows, len(record.heads))
        if (record.site, record.layer) in gated:
            normed = F.layer_norm(F.gelu(values), values.shape[1:])
            total["normed values"] += torch.stack([normed, normed.square()]).mean(3).sum(1)

    return Measured(checkpoint, examples, widths, lambda module, sums: partial(add, sums))


def products_by_head(rows: Tensor, heads: int) -> Tensor:
    """From [tokens, H · size] to the summed outer products of each head, [H, size, size]."""
    by_head = rows.unflatten(1, (heads, -1)).transpose(0, 1)
    return by_head.mT @ by_head


def own_blocks(products: Tensor, heads: int) -> Tensor:
    """From products [H · size, H · size] to those within each head, [H, size, size]."""
    by_head = products.unflatten(0, (heads, -1)).unflatten(2, (heads, -1))
    return by_head.diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _require_enough(checkpoint: Checkpoint, examples: Examples) -> None:
    size = max(checkpoint.geometry.attention_head_size, checkpoint.geometry.value_size)
    for side, id_lists in zip(("source", "target"), zip(*examples.pairs)):
        tokens = sum(map(len, id_lists))
        if tokens < _LEAST_TOKENS * size:
            raise InputError(
                f"Too little data: the {len(examples)} pair(s) to calibrate on have {tokens} "
                f"{side} tokens, and heads of size {size} need at least {_LEAST_TOKENS * size}. "
                "Give more pairs, best a few hundred, and raise --max-pairs if it limits them."
            )


def _centred(rows: Tensor, layout: Layout) -> Tensor:
    """Rows [tokens, width], less the mean of their own sentence."""
    padded = layout.pad(rows)  # Shape: [B, n, width]
    means = padded.sum(1, keepdim=True) / layout.mask.sum(1).view(-1, 1, 1)
    return layout.pack(padded - means)


def correction(lost: Tensor, moments: Moments, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """What to add to the new output matrix [D, new width] to make up for `lost` [D, old width].

    `lost` is the part of the old output matrix that the new one leaves out. `reduce` maps rows of
    old head outputs to rows of new ones.
    """
    lost, crossed = lost.double(), reduce(moments["outputs"]).t()  # Shape: [new width, old width]
    kept = reduce(crossed)  # Shape: [new width, new width]
    scales = inverse_scales(kept)
    variances, directions = torch.linalg.eigh(scales * kept * scales.t())
    variances = variances.clamp(min=0)
    overlaps = directions.t() @ (scales * crossed) @ lost.t()  # Shape: [new width, D]

    # Generalised cross-validation picks the ridge: the fewer the tokens, the less is changed.
    explained = overlaps.square().sum(1) * (variances + 2 * _RIDGES) / (variances + _RIDGES) ** 2
    errors = ((lost @ moments["outputs"] * lost).sum() - explained.sum(1)).clamp(min=0)
    freedom = moments["tokens"] / _TOKENS_PER_SAMPLE - (variances / (variances + _RIDGES)).sum(1)
    ridge = _RIDGES[(errors / freedom**2).masked_fill(freedom <= 0, torch.inf).argmin()]
    return (scales * directions / (variances + ridge) @ overlaps).t().float()


def correction_for_columns(output: Tensor, moments: Moments, kept: Tensor) -> Tensor:
    """What to add to the `kept` columns of an output matrix to make up for the others."""
    return correction(output.index_fill(1, kept, 0), moments, lambda rows: rows[:, kept])


def inverse_scales(products: Tensor) -> Tensor:
    """What gives each feature a mean square of 1, as [width, 1]. It is 0 for a feature that is."""
    squares = products.diagonal().unsqueeze(1)
    return squares.rsqrt().masked_fill(squares <= 0, 0)
