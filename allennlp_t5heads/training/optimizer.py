"""The optimiser and the learning-rate schedule of the shipped configs."""

import logging
from typing import List, Optional, Tuple

import torch
from allennlp.training.learning_rate_schedulers import LearningRateScheduler
from allennlp.training.optimizers import Optimizer, ParameterGroupsType, make_parameter_groups

from allennlp_t5heads.compat.kernels import fastest_adamw_options

logger = logging.getLogger(__name__)


@Optimizer.register("t5heads_adamw")
class FastAdamW(Optimizer, torch.optim.AdamW):
    """AdamW by the fastest kernel, which AllenNLP's own registration cannot ask for."""

    def __init__(
        self,
        model_parameters: List[Tuple[str, torch.nn.Parameter]],
        parameter_groups: Optional[ParameterGroupsType] = None,
        lr: float = 0.001,
        betas: Tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        groups = make_parameter_groups(model_parameters, parameter_groups)
        kernel = fastest_adamw_options(weight for _, weight in model_parameters)
        super().__init__(groups, lr, betas, eps, weight_decay, amsgrad, **kernel)


@LearningRateScheduler.register("t5heads_linear")
class LinearSchedule(LearningRateScheduler):
    """Warm up for `warmup_steps`, or a tenth of the run if that is less, then fall linearly.

    A lazy loader does not tell the length of the run. The rate then stays at its peak.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        num_steps_per_epoch: Optional[int] = None,
        warmup_steps: int = 1000,
    ) -> None:
        super().__init__(optimizer)
        self.steps = 0
        self.total_steps = num_epochs * num_steps_per_epoch if num_steps_per_epoch else None
        if None in self.base_values:
            logger.info("The optimiser chooses its own learning rate, so the schedule is not used.")
        elif self.total_steps:
            warmup_steps = min(warmup_steps, self.total_steps // 10)
        else:
            logger.warning(
                "The loader does not know its length, so the learning rate rises for %d steps and "
                "then stays constant. Set data_loader.batches_per_epoch to have it decay.",
                warmup_steps,
            )
        self.warmup_steps = max(warmup_steps, 1)

    def get_values(self) -> List[Optional[float]]:
        share = min(self.steps / self.warmup_steps, 1.0)
        if self.total_steps and self.steps > self.warmup_steps:
            # Batching by token count may give a few more steps than announced. None is wasted.
            steps_left = max(self.total_steps - self.steps, 0) + 1
            share = steps_left / (self.total_steps - self.warmup_steps + 1)
        return [None if peak is None else share * peak for peak in self.base_values]

    def step(self, metric: Optional[float] = None) -> None:
        """The end of an epoch changes nothing."""

    def step_batch(self, batch_num_total: Optional[int] = None) -> None:
        self.steps = self.steps + 1 if batch_num_total is None else batch_num_total
        for group, rate in zip(self.optimizer.param_groups, self.get_values()):
            group["lr"] = rate
