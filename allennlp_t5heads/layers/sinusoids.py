"""The 2017 paper's position vectors."""

import torch
from torch import Tensor


def sinusoids(length: int, like: Tensor) -> Tensor:
    """[length, D], with the width, type and device of `like`: sines in the even entries."""
    width = like.size(-1)
    rates = 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.outer(torch.arange(length, dtype=torch.float64), rates)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)[:, :width].to(like)
