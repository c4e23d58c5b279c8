"""AdamW by the fastest kernel: AllenNLP's own registration cannot ask for the fused one."""

from typing import List, Optional, Tuple

import torch
from allennlp.training.optimizers import Optimizer, ParameterGroupsType, make_parameter_groups

from allennlp_t5heads.compat.kernels import fastest_adamw_options


@Optimizer.register("t5heads_adamw")
class FastAdamW(Optimizer, torch.optim.AdamW):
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
        super().__init__(
            params=make_parameter_groups(model_parameters, parameter_groups),
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            **fastest_adamw_options(weight for _, weight in model_parameters),
        )
