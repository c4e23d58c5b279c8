"""Two-pass scheduled sampling (Mihaylova and Martins, 2019): train on the model's own guesses."""

import math
from typing import Any, Callable, Optional

import torch
from allennlp.common import Registrable
from torch import Tensor, nn

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import StackOutput
from allennlp_t5heads.training.loss import row_chunks


class ScheduledSampling(nn.Module, Registrable):
    """Keeps each gold input with a probability that falls to `floor` as training goes on.

    A guess is the probability-weighted mean of the `top_k` likeliest tokens' embeddings: 1 is the
    argmax, and None is the whole vocabulary.
    """

    default_implementation = "inverse_sigmoid"

    def __init__(self, floor: float = 0.0, top_k: Optional[int] = 1, **unknown: Any) -> None:
        super().__init__()
        if unknown:
            raise InputError(f"scheduled_sampling.{min(unknown)} is not a key of this schedule.")
        _require(0 <= floor <= 1, "floor", floor, "between 0 and 1")
        _require(top_k is None or top_k >= 1, "top_k", top_k, "at least 1, or null")
        self.floor = floor
        self.top_k = top_k
        # Unused: the trainer counts the steps. Checkpoints of format 1 hold it, and must load.
        self.register_buffer("steps_begun", torch.zeros((), dtype=torch.long))

    def schedule(self, step: int) -> float:
        raise NotImplementedError

    def gold_probability(self, step: int) -> float:
        return min(1.0, max(self.floor, self.schedule(step)))

    def mixer(
        self, module: EncoderDecoder, first_pass: StackOutput, keep: float
    ) -> Callable[[Tensor], Tensor]:
        """A function that swaps embedded gold inputs for the guesses of the slots before them."""
        layout, hidden = first_pass.layout, first_pass.hidden
        is_start = layout.pack((layout.positions == 0).expand(layout.mask.shape))
        swapped = (torch.rand(len(hidden), device=hidden.device) >= keep) & ~is_start
        slots = swapped.nonzero().squeeze(1)
        table = module.token_embeddings.weight
        guesses = [hidden.new_empty(0, hidden.size(1))]
        with torch.no_grad():
            for rows in row_chunks(len(slots), len(table)):
                logits = module.logits(hidden[slots[rows] - 1])
                if self.top_k is None:
                    guesses.append(logits.softmax(1).to(table.dtype) @ table)
                else:
                    best, tokens = logits.topk(min(self.top_k, len(table)))
                    embedded = module.token_embeddings(tokens)
                    guesses.append((best.softmax(1).unsqueeze(2) * embedded).sum(1))
        return lambda embedded: embedded.index_copy(0, slots, torch.cat(guesses).to(embedded))


@ScheduledSampling.register("linear")
class LinearSampling(ScheduledSampling):
    """k − c · step."""

    def __init__(self, c: float, k: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _require(c >= 0, "c", c, "at least 0")
        self.k, self.c = k, c

    def schedule(self, step: int) -> float:
        return self.k - self.c * step


@ScheduledSampling.register("exponential")
class ExponentialSampling(ScheduledSampling):
    """k ** step."""

    def __init__(self, k: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _require(0 < k < 1, "k", k, "above 0 and below 1")
        self.k = k

    def schedule(self, step: int) -> float:
        return self.k**step


@ScheduledSampling.register("inverse_sigmoid")
class InverseSigmoidSampling(ScheduledSampling):
    """k / (k + exp(step / k))."""

    def __init__(self, k: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _require(k >= 1, "k", k, "at least 1")
        self.k = k

    def schedule(self, step: int) -> float:
        decay = self.k * math.exp(-step / self.k)  # This way round, it cannot overflow.
        return decay / (decay + 1)


def _require(met: bool, key: str, value: Any, wanted: str) -> None:
    if not met:
        raise InputError(f"scheduled_sampling.{key} is {value}, but must be {wanted}.")
