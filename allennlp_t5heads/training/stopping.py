"""Ctrl-C, SIGTERM and SIGHUP let the current step finish, save a checkpoint, and end the run."""

import logging
import multiprocessing
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, List, Sequence

import torch.distributed as dist
from allennlp.common.util import SigTermReceived
from allennlp.nn.util import dist_reduce_sum
from allennlp.training import GradientDescentTrainer, TrainerCallback

logger = logging.getLogger(__name__)

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


class SaveOnSignal(TrainerCallback):
    """Until the first step there is nothing to save, and a signal acts at once."""

    def __init__(self, serialization_dir: str) -> None:
        super().__init__(serialization_dir)
        self._process = os.getpid()
        self._handlers = ExitStack()
        self._received: List[int] = []
        self._is_listening = self._all_agree = self._is_stopping = self._is_saved = False

    def on_backward(self, trainer: GradientDescentTrainer, *args: Any, **kwargs: Any) -> bool:
        if not self._is_listening and trainer._checkpointer is not None:
            self._handlers.enter_context(signals_go_to(self._note_signal))
            self._is_listening = True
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
        raise SigTermReceived if trainer._distributed else _stop_for(self._received[0])

    def on_end(self, trainer: GradientDescentTrainer, *args: Any, **kwargs: Any) -> None:
        with self._handlers:
            # Only here has validation given back the weights that a moving average replaced.
            if self._is_stopping:
                if not self._is_saved:
                    trainer._checkpointer.save_checkpoint(trainer)
                logger.info("Saved a checkpoint after step %d.", trainer._total_batches_completed)
                if trainer._distributed:
                    dist.barrier()
        if self._is_stopping and not trainer._primary and multiprocessing.parent_process():
            # Once one process has ended, torch ends the others, and the first has yet to archive.
            threading.Event().wait()

    def _note_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGTERM and os.getpid() != self._process:
            raise SigTermReceived  # A data loader ends its forked workers this way.
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._received.append(number)


@contextmanager
def signals_passed_on() -> Iterator[None]:
    """For the process that starts the training processes: have them save and stop, and wait."""
    received: List[int] = []

    def pass_on(number: int, frame: Any) -> None:
        received.append(number)
        if not multiprocessing.active_children():
            raise _stop_for(number)
        for worker in multiprocessing.active_children():
            worker.terminate()

    try:
        with signals_go_to(pass_on):
            yield
    except Exception as error:
        # A worker's error arrives as the text of its traceback.
        if received or str(error).rstrip().endswith(SigTermReceived.__name__):
            raise _stop_for(received[0] if received else signal.SIGTERM) from None
        raise


def end_with_parent() -> None:
    """For a training process. Its parent holds the lock, so after a kill it must write no more."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    if multiprocessing.parent_process():
        threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _stop_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SigTermReceived(number)


@contextmanager
def signals_go_to(handler: Callable, names: Sequence[str] = _STOP_SIGNALS) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as undo:
        for number in (s for s in signal.Signals if s.name in names and is_main_thread):
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
