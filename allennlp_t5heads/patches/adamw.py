"""The optimiser behind `huggingface_adamw`, which transformers 5 no longer ships."""

from typing import Any, Callable, Dict, Iterable, Optional, Tuple

import torch


class AdamW(torch.optim.Optimizer):
    """Unlike torch's: bias correction is optional and leaves `eps` alone, and decay comes last."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: Tuple[float, float],
        eps: float,
        weight_decay: float,
        correct_bias: bool,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=correct_bias
        )
        super().__init__(params, defaults)

    def step(self, closure: Optional[Callable[[], Any]] = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: Dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:  # under the old keys, so that a run begun on the classic stack recovers
            zeros = torch.zeros_like(weight)
            state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
        state["step"] += 1
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
        rate = group["lr"]
        if group["correct_bias"]:
            rate *= (1 - beta2 ** state["step"]) ** 0.5 / (1 - beta1 ** state["step"])
        weight.addcdiv_(mean, square.sqrt() + group["eps"], value=-rate)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
