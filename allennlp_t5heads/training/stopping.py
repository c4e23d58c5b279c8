"""Ctrl-C and SIGTERM let the current step finish, save a checkpoint, and then end the run."""

import logging
import os
import signal
import threading
from typing import Any, Dict, Set

import torch.distributed as dist
from allennlp.common.util import SigTermReceived
from allennlp.nn.util import dist_reduce_sum
from allennlp.training import GradientDescentTrainer, TrainerCallback

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SaveOnSignal(TrainerCallback):
    """Until the first step there is nothing to save, and a signal acts at once."""

    def __init__(self, serialization_dir: str) -> None:
        super().__init__(serialization_dir)
        self._process = os.getpid()
        self._old_handlers: Dict[int, Any] = {}
        self._received: Set[int] = set()
        self._all_agree = self._is_stopping = self._is_saved = False

    def on_backward(self, trainer: GradientDescentTrainer, *args: Any, **kwargs: Any) -> bool:
        can_listen = threading.current_thread() is threading.main_thread()
        if not self._old_handlers and trainer._checkpointer is not None and can_listen:
            self._old_handlers = {s: signal.signal(s, self._note_signal) for s in STOP_SIGNALS}
        # Every process passes here for every batch, so this is where they can agree to stop.
        self._all_agree = dist_reduce_sum(len(self._received)) > 0
        return False

    def on_batch(
        self, trainer: GradientDescentTrainer, *args: Any, is_training: bool, **kwargs: Any
    ) -> None:
        if not (self._all_agree if trainer._distributed else self._received):
            return
        if is_training:  # The trainer would call this next.
            self._is_saved = trainer._checkpointer.maybe_save_checkpoint(
                trainer, trainer._epochs_completed, trainer._batches_in_epoch_completed
            )
        self._is_stopping = True
        # torch takes a worker that ends in KeyboardInterrupt for one that succeeded.
        if signal.SIGINT in self._received and not trainer._distributed:
            raise KeyboardInterrupt
        raise SigTermReceived

    def on_end(self, trainer: GradientDescentTrainer, *args: Any, **kwargs: Any) -> None:
        try:
            # Only here has validation given back the weights that a moving average replaced.
            if self._is_stopping:
                if not self._is_saved:
                    trainer._checkpointer.save_checkpoint(trainer)
                logger.info("Saved a checkpoint after step %d.", trainer._total_batches_completed)
                if trainer._distributed:
                    dist.barrier()
        finally:
            for number, handler in self._old_handlers.items():
                signal.signal(number, handler)
            self._old_handlers = {}

    def _note_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGTERM and os.getpid() != self._process:
            raise SigTermReceived  # A data loader ends its forked workers this way.
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._received.add(number)
