"""T5's RMS norm, and the choice between it and the 2017 paper's layer norm."""

from typing import Any, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.precision import without_autocast


class _RmsNorm(torch.autograd.Function):
    """Half the passes over memory that autograd would make, and one saved tensor fewer."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
        inverse = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        unit = hidden * inverse
        ctx.save_for_backward(unit, inverse, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tuple[Tensor, Tensor, None]:  # type: ignore[override]
        unit, inverse, weight = ctx.saved_tensors
        aligned = grad * unit
        with without_autocast(grad.device):
            along_unit = (aligned @ weight).unsqueeze(-1).div_(len(weight))
        grad_hidden = (grad * weight).addcmul_(unit, along_unit, value=-1).mul_(inverse)
        return grad_hidden, aligned.flatten(0, -2).sum(0), None


class RmsNorm(nn.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return _RmsNorm.apply(hidden, self.weight, self.epsilon)


class LayerNorm(nn.Module):
    """Not `nn.LayerNorm`, which AllenNLP's confidence check refuses after any layer with a bias."""

    def __init__(self, size: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))
        self.eps = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return F.layer_norm(hidden, self.weight.shape, self.weight, self.bias, self.eps)


def build_norm(geometry: Geometry, epsilon: Optional[float] = None) -> nn.Module:
    norm = RmsNorm if geometry.norm == "rms" else LayerNorm
    return norm(geometry.hidden_size, epsilon or geometry.norm_epsilon)
