"""The `lora` key: peft's low-rank adapters on a frozen model."""

from typing import Any, Dict, List, Optional

import torch
from allennlp.common import FromParams
from torch import Tensor, nn

from allennlp_t5heads.checkpoints.weight_names import MODULE_PREFIX, our_name, their_name
from allennlp_t5heads.compat import import_peft
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder


class Lora(FromParams):
    """Each target's weight W becomes W + alpha / rank * B A, and only A and B train."""

    def __init__(
        self,
        rank: int = 8,
        alpha: float = 16,
        dropout: float = 0.0,
        targets: Optional[List[str]] = None,
    ) -> None:
        if rank < 1 or alpha <= 0 or not 0 <= dropout < 1:
            raise InputError(
                f"model.lora has rank {rank}, alpha {alpha} and dropout {dropout}, but needs a "
                "positive rank and alpha, and a dropout of at least 0 and below 1."
            )
        self.targets = ["query", "value"] if targets is None else list(map(our_name, targets))
        self._numbers = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout}

    @property
    def settings(self) -> Dict[str, Any]:
        """The keys of adapter_config.json for transformers' T5."""
        targets = list(map(their_name, self.targets))
        kind = {"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM"}
        return {**kind, **self._numbers, "target_modules": targets}

    def attach(self, t5: EncoderDecoder) -> None:
        """Put peft's layers in place of the targets, and freeze everything else."""
        peft = import_peft()
        layers = [name for name, layer in t5.named_modules() if isinstance(layer, nn.Linear)]
        known = list(dict.fromkeys(name.split(".")[-1] for name in layers if ".blocks." in name))
        if not self.targets or not set(self.targets) <= set(known):
            raise InputError(
                f"model.lora.targets is {self.targets}, but must list one or more of this model's "
                f"layers: {', '.join(known)}."
            )
        config = peft.LoraConfig(**self._numbers, target_modules=self.targets)
        peft.inject_adapter_in_model(config, t5)
        for name, layer in t5.named_modules():
            # peft has given these the type of the weight that they adapt, and on meta no values.
            if isinstance(layer, nn.Linear) and ".lora_" in name:
                layer.weight = nn.Parameter(torch.zeros(layer.weight.shape))
                if ".lora_A" in name:
                    layer.reset_parameters()


def save_only_what_trains(model: nn.Module) -> None:
    """Leave the frozen base out of the model's state dict, and so out of every checkpoint."""
    model._register_state_dict_hook(_drop_frozen)
    model.register_load_state_dict_post_hook(_excuse_frozen)


def _drop_frozen(model: nn.Module, state: Dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name in _frozen_names(model):
        del state[prefix + name]


def _excuse_frozen(model: nn.Module, result: Any) -> None:
    frozen = tuple(_frozen_names(model))
    result.missing_keys[:] = [name for name in result.missing_keys if not name.endswith(frozen)]


def _frozen_names(model: nn.Module) -> List[str]:
    return [
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if name.startswith(MODULE_PREFIX) and not weight.requires_grad and ".lora_" not in name
    ]
