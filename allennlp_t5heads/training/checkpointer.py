"""Checkpoints that survive a kill at any moment, and resume a run exactly."""

import logging
import os
import random
import time
from typing import Any, Dict, List, Optional, Tuple, Union

import numpy
import torch
from allennlp.training import Checkpointer
from allennlp.training.trainer import TrainerCheckpoint

from allennlp_t5heads.checkpoints.weight_files import first_not_finite, read_weight_file
from allennlp_t5heads.compat.serialization import load_tensors, save_tensors
from allennlp_t5heads.compat.sharding import local_part
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import new_file
from allennlp_t5heads.training import run_folder
from allennlp_t5heads.training.run_folder import TRAINING_STATE, WEIGHTS, Point, RunFolder
from allennlp_t5heads.training.sharding import lend_weights, write_whole_weights

logger = logging.getLogger(__name__)

# Two, because one process may have finished a save that another was killed in.
RESUMABLE_CHECKPOINTS = 2


@Checkpointer.register("t5heads")
class AtomicCheckpointer(Checkpointer):
    """Saves after every epoch and at the given intervals, under AllenNLP's file names.

    It keeps the weights of the newest `keep_most_recent_by_count` checkpoints (None: of all), and
    of `keep_from_best` checkpoints starting with the one of lowest validation perplexity.
    """

    def __init__(
        self,
        serialization_dir: Union[str, os.PathLike],
        save_every_num_seconds: Optional[float] = None,
        save_every_num_batches: Optional[int] = None,
        keep_most_recent_by_count: Optional[int] = 5,
        keep_from_best: int = 5,
    ) -> None:
        super().__init__(
            serialization_dir,
            save_every_num_seconds=save_every_num_seconds,
            save_every_num_batches=save_every_num_batches,
            keep_most_recent_by_count=keep_most_recent_by_count,
        )
        self._keep_from_best = keep_from_best
        self._random_state = run_folder.RANDOM_STATE.format(rank=self._rank)
        self._order_at_start = self._order_after_batch = random.getstate()

    @property
    def _run(self) -> RunFolder:
        return RunFolder(self._serialization_dir)

    @property
    def _training_state(self) -> str:
        share = run_folder.TRAINING_SHARE.format(rank=self._rank)
        return share if self.state_is_sharded else TRAINING_STATE

    def maybe_save_checkpoint(
        self, trainer: Any, num_epochs_completed: int, num_batches_in_epoch_completed: int
    ) -> bool:
        # Python's generator shuffles the data. A recovered trainer draws all past batches again,
        # but does not validate again, so after each epoch we undo what validation drew.
        if num_batches_in_epoch_completed:
            self._order_after_batch = random.getstate()
        else:
            random.setstate(self._order_after_batch)
            # Free the gradients, to make room for best.th, which is read after the last epoch.
            trainer.model.zero_grad(set_to_none=True)
        return super().maybe_save_checkpoint(
            trainer, num_epochs_completed, num_batches_in_epoch_completed
        )

    def save_checkpoint(self, trainer: Any) -> None:
        point = Point(trainer._epochs_completed, trainer._batches_in_epoch_completed)
        files: Dict[str, Any] = {self._random_state: self._generator_states(trainer.cuda_device)}
        checkpoint = trainer.get_checkpoint_state()  # None where another process saves the model
        if checkpoint is not None:
            _refuse_weights_that_are_not_finite(trainer.model)
            files[self._training_state] = _plain(checkpoint.trainer_state)
        if trainer._primary:
            files[WEIGHTS] = checkpoint.model_state  # last: its arrival completes the checkpoint
        for kind, state in files.items():
            with new_file(self._run.path(point, kind), force=True) as temporary:
                if kind == WEIGHTS and self.state_is_sharded:
                    write_whole_weights(trainer.model, temporary)
                else:
                    save_tensors(state, temporary)
        if self.state_is_sharded and not trainer._primary:
            lend_weights(trainer.model)
        self._note_latest(point)
        self._prune(point, list(files))

    def find_latest_checkpoint(self) -> Optional[Tuple[str, str]]:
        """The one last saved or loaded. Newer files may be left from before a recovery."""
        epochs = self._last_save_num_epochs_completed
        point = Point(epochs, self._last_save_num_batches_in_epoch_completed)
        paths = str(self._run.path(point)), str(self._run.path(point, self._training_state))
        return paths if any(point) else None

    def load_checkpoint(self) -> Optional[TrainerCheckpoint]:
        """The trainer calls this as it starts, whether or not there is anything to recover."""
        self._order_at_start = random.getstate()
        run, point = self._run, self._run.resume_point()
        if point is None:
            return None
        logger.info("Recovering from %s", run.path(point))
        if run.path(point, self._random_state).exists():
            self._restore_generators(load_tensors(run.path(point, self._random_state)))
        self._note_latest(point)
        weights = (read_weight_file if self.state_is_sharded else load_tensors)(run.path(point))
        return TrainerCheckpoint(weights, load_tensors(run.path(point, self._training_state)))

    def _note_latest(self, point: Point) -> None:
        self._last_save_time = time.time()
        self._last_save_num_epochs_completed = point.epochs
        self._last_save_num_batches_in_epoch_completed = point.batches

    def _prune(self, point: Point, kinds: List[str]) -> None:
        run, count = self._run, self._keep_most_recent_by_count
        for kind in kinds:
            # Files past `point` are left from before a recovery, and must not displace these.
            points = [p for p in run.points(kind) if p <= point]
            old = points[:-RESUMABLE_CHECKPOINTS]
            if kind != WEIGHTS:
                for stale in old:
                    run.path(stale, kind).unlink()
            elif count is not None:
                best = run.best()
                wanted = points[::-1][:count]
                wanted += run.starting_at(best, self._keep_from_best) if best else []
                for stale in sorted(set(old) - set(wanted)):
                    run.delete_weights(stale)

    def _generator_states(self, device: torch.device) -> Dict[str, Any]:
        on_gpu = device.type == "cuda"  # Each GPU has a generator of its own.
        return {
            "order_at_start": self._order_at_start,
            "order_after_batch": self._order_after_batch,
            "cpu": torch.get_rng_state(),
            "cuda": {str(device): torch.cuda.get_rng_state(device)} if on_gpu else {},
        }

    def _restore_generators(self, states: Dict[str, Any]) -> None:
        self._order_at_start = states["order_at_start"]
        self._order_after_batch = states["order_after_batch"]
        random.setstate(self._order_at_start)
        torch.set_rng_state(states["cpu"])
        for device, state in states["cuda"].items():
            torch.cuda.set_rng_state(state, device)


def _refuse_weights_that_are_not_finite(model: torch.nn.Module) -> None:
    spoiled = first_not_finite({name: weight.data for name, weight in model.named_parameters()})
    if spoiled:
        raise InputError(
            f"Training diverged: {spoiled} is no longer finite. It was not saved, and earlier "
            "checkpoints are untouched. Lower the learning rate, set trainer.grad_norm, and "
            "leave trainer.use_amp off, because T5 overflows in float16."
        )


def _plain(state: Any) -> Any:
    """Loading without code would refuse sharded tensors, and the schedulers' numpy scalars."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    return state.item() if isinstance(state, numpy.generic) else local_part(state)
