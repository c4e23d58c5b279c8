"""Least squares for an output matrix, so that what is left of the heads stands in for the rest."""

from typing import Callable

import torch
from torch import Tensor

from allennlp_t5heads.surgery.moments import Moments

_RIDGES = torch.logspace(-5, 2, 15, dtype=torch.float64).unsqueeze(1)
# Tokens of one sentence resemble each other, so each counts as half an independent one.
_TOKENS_PER_SAMPLE = 2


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


def inverse_scales(products: Tensor) -> Tensor:
    """What gives each feature a mean square of 1, as [width, 1]. It is 0 for a feature that is."""
    squares = products.diagonal().unsqueeze(1)
    return squares.rsqrt().masked_fill(squares <= 0, 0)
