"""The best few tokens of each row, without sorting the vocabulary."""

from typing import Tuple

import torch
from torch import Tensor

from allennlp_t5heads.compat.kernels import on_cpu

_GROUP = 64


def group_maxima(scores: Tensor) -> Tensor:
    """The maximum of each run of `_GROUP` columns. The last run may be shorter."""
    whole = scores.size(1) // _GROUP * _GROUP
    maxima = scores[:, :whole].view(len(scores), -1, _GROUP).amax(2)
    if whole == scores.size(1):
        return maxima
    return torch.cat([maxima, scores[:, whole:].amax(1, keepdim=True)], dim=1)


def group_columns(groups: Tensor, vocabulary: int) -> Tensor:
    """The columns [..., _GROUP] of these groups. A short last group repeats its last column."""
    return (groups.unsqueeze(-1) * _GROUP + torch.arange(_GROUP)).clamp_(max=vocabulary - 1)


def top(scores: Tensor, count: int) -> Tuple[Tensor, Tensor]:
    """`scores.topk(count)`. The best columns lie in the groups with the best maxima."""
    vocabulary = scores.size(1)
    if not on_cpu(scores) or vocabulary < 4 * count * _GROUP:
        return scores.topk(count)
    groups = group_maxima(scores).topk(count, sorted=False).indices
    columns = group_columns(groups, vocabulary).flatten(1)
    candidates = scores.gather(1, columns)
    if vocabulary % _GROUP:
        candidates[:, 1:].masked_fill_(columns[:, 1:] == columns[:, :-1], -torch.inf)
    best, places = candidates.topk(count)
    return best, columns.gather(1, places)
