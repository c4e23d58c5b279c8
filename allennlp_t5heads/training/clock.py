"""For a run that has a given time: a clock to end it, and cheaper steps."""

import itertools
import time
from typing import Any, Dict, Iterator, List

import torch
from allennlp.data import TensorDict
from allennlp.nn.util import dist_reduce
from allennlp.training import GradientDescentTrainer, TrainerCallback
from torch.distributed import ReduceOp

_WARMUP = 0.04  # of the time
_LEAST_RATE = 0.01  # of the peak, so that no step is wasted


@TrainerCallback.register("t5heads_clock")
class Clock(TrainerCallback):
    """Makes each epoch an equal share of `seconds`, going round the data as often as that takes.

    It is also the schedule: the learning rates rise, and then fall until the time is up. The last
    weights are therefore the ones to keep. A recovered run has the time that its checkpoint had.
    """

    def __init__(self, serialization_dir: str, seconds: float) -> None:
        super().__init__(serialization_dir)
        self._seconds, self._spent = seconds, 0.0
        self._steps: List[int] = []  # of each epoch so far, which recovery draws again
        self._peaks: List[float] = []

    def state_dict(self) -> Dict[str, Any]:
        return {"spent": self._elapsed(), "steps": self._steps, "peaks": self._peaks}

    def load_state_dict(self, state_dict: Dict[str, Any]) -> None:
        self._spent, self._steps, self._peaks = map(state_dict.get, ("spent", "steps", "peaks"))  # type: ignore[assignment]

    def on_start(
        self, trainer: GradientDescentTrainer, is_primary: bool = True, **kwargs: Any
    ) -> None:
        super().on_start(trainer, is_primary, **kwargs)
        self._began, self._steps_a_pass = time.monotonic(), len(trainer.data_loader)
        self._peaks = self._peaks or [group["lr"] for group in trainer.optimizer.param_groups]
        self._batches = itertools.chain.from_iterable(itertools.repeat(trainer.data_loader))
        trainer.data_loader = self

    def on_epoch(
        self, trainer: GradientDescentTrainer, metrics: Dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        metrics["passes"] = sum(self._steps) / self._steps_a_pass

    def __iter__(self) -> Iterator[TensorDict]:
        """One epoch's batches."""
        trainer: Any = self.trainer
        epoch = trainer._epochs_completed
        self._steps += [0] * (epoch + 1 - len(self._steps))
        yield from itertools.islice(self._batches, self._steps[epoch])
        if epoch < trainer._start_after_epochs_completed:
            return
        trainer._metric_tracker._best_so_far = None
        for step in itertools.count():
            # All processes must see one time, or they would part ways.
            share = dist_reduce(self._elapsed(), ReduceOp.MAX) / self._seconds
            if step and share >= (epoch + 1) / trainer._num_epochs:
                return
            rate = max(min(share / _WARMUP, (1 - share) / (1 - _WARMUP)), _LEAST_RATE)
            for group, peak in zip(trainer.optimizer.param_groups, self._peaks):
                group["lr"] = rate * peak
            self._steps[epoch] += 1
            yield next(self._batches)

    def _elapsed(self) -> float:
        return self._spent + time.monotonic() - self._began


@TrainerCallback.register("t5heads_shortlist")
class Shortlist(TrainerCallback):
    """Has training score mainly the tokens that its targets use. The model keeps all of its own."""

    def on_start(self, trainer: GradientDescentTrainer, *args: Any, **kwargs: Any) -> None:
        rows = trainer.data_loader.iter_instances()
        used = sorted({token for row in rows for token in row["target_tokens"].token_ids})
        if 2 * len(used) < trainer.model.t5.geometry.vocab_size:
            trainer.model.objective.shortlist = torch.tensor(used, device=trainer.cuda_device)
