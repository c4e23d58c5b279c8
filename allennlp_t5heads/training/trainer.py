"""AllenNLP's trainer with what our models need besides, whether or not a config asks."""

import inspect
import logging
import math
import re
from functools import wraps
from pathlib import Path
from typing import Any, Dict, Tuple

from allennlp.common.file_utils import hardlink_or_copy
from allennlp.nn.parallel import DdpWrappedModel, TorchDdpAccelerator
from allennlp.training import GradientDescentTrainer, Trainer
from allennlp.training.callbacks import ShouldValidateCallback

from allennlp_t5heads.checkpoints.weight_files import read_weight_file
from allennlp_t5heads.compat.devices import chosen_device, tensor_float_32
from allennlp_t5heads.compat.serialization import save_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import new_file
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.training.replacing import drop_if_superseded
from allennlp_t5heads.training.report import Report
from allennlp_t5heads.training.run_folder import RunFolder
from allennlp_t5heads.training.sharding import ShardingAccelerator, mark_as_shares
from allennlp_t5heads.training.stopping import SaveOnSignal, end_with_parent

logger = logging.getLogger(__name__)

_stock_build = GradientDescentTrainer.from_partial_objects.__func__
# Where a scheduler keeps what it made of `num_epochs`.
_SCHEDULE_LENGTHS = ("num_epochs", "total_steps", "warmup_steps")


class _NotYetWrapped(TorchDdpAccelerator):
    """torch's wrapper renames the weights and fixes which ones train, so it has to come last."""

    def wrap_model(self, model: Any) -> Tuple[Any, DdpWrappedModel]:
        return model.to(self.cuda_device), DdpWrappedModel(model)


@Trainer.register("gradient_descent", constructor="from_partial_objects", exist_ok=True)
class RunTrainer(GradientDescentTrainer):
    """The default trainer. For a model that is not ours, it builds AllenNLP's own."""

    _num_epochs: int

    @classmethod
    @wraps(_stock_build)  # Its signature is the config's schema.
    def from_partial_objects(cls, model: Any, **keys: Any) -> Trainer:
        if not isinstance(getattr(model, "t5", None), EncoderDecoder):
            return GradientDescentTrainer.from_partial_objects(model, **keys)
        for key in sorted(keys.keys() - {*inspect.signature(_stock_build).parameters}):
            if key != "run_sanity_checks":  # AllenNLP's old name for run_confidence_checks
                raise InputError(f"trainer.{key} is not a key of AllenNLP's trainer.")
        if not RunFolder(keys["serialization_dir"]).has_states():  # Recovery could not mend one.
            _check_patterns(model, keys)
        keys["cuda_device"] = chosen_device(keys.get("cuda_device"))
        if keys.get("distributed"):
            end_with_parent()
        wrapper = keys.get("ddp_accelerator")
        if keys.get("distributed") and isinstance(wrapper, (TorchDdpAccelerator, type(None))):
            wrapper = wrapper or TorchDdpAccelerator(cuda_device=keys["cuda_device"])
            keys["ddp_accelerator"] = _NotYetWrapped(cuda_device=wrapper.cuda_device)
        kind = ShardedTrainer if isinstance(wrapper, ShardingAccelerator) else cls
        try:
            trainer = _stock_build(kind, model, **keys)
        except ValueError as error:  # how optimisers and schedulers refuse a setting
            raise InputError(f"A setting in `trainer` is wrong: {error}") from error
        if hasattr(model, "scorer") and keys.get("validation_data_loader") is not None:
            model.scorer.check_targets(keys["validation_data_loader"])
        if wrapper and wrapper is not keys["ddp_accelerator"]:
            _, trainer._ddp_wrapped_model = wrapper.wrap_model(model)
        return trainer

    def train(self) -> Dict[str, Any]:
        # At the end, because a checkpoint stores the callbacks' states by position.
        for kind in (Report, SaveOnSignal) if self._serialization_dir else ():
            if not any(isinstance(callback, kind) for callback in self._callbacks):
                self._callbacks.append(kind(self._serialization_dir))
        metrics = super().train()
        if "epoch" not in metrics:  # A recovered run that had no epoch left knows only its best.
            return {**RunFolder(self._serialization_dir).last_metrics(), **metrics}
        return metrics

    def batch_outputs(self, batch: Any, for_training: bool) -> Dict[str, Any]:
        self.model.optimizer_steps = self._total_batches_completed
        return super().batch_outputs(batch, for_training)

    def _train_epoch(self, epoch: int) -> Dict[str, float]:
        if self._serialization_dir:  # The disk should not hold two runs for long.
            drop_if_superseded(Path(self._serialization_dir))
        # It would decide for the next epoch before this one's weights are kept as the best.
        for callback in self._callbacks:
            if isinstance(callback, ShouldValidateCallback):
                self._should_validate_this_epoch = callback._should_validate(epoch)
                callback.on_epoch = lambda *args, **kwargs: None
        with tensor_float_32(self.cuda_device):  # Validation comes after, and stays exact.
            return super()._train_epoch(epoch)

    def _save_model_state(self, path: str) -> None:
        """Never in place: the old file may be a link to a checkpoint, or in use."""
        with new_file(path, force=True) as temporary:
            save_tensors((self._ddp_wrapped_model or self.model).state_dict(), temporary)

    def _maybe_restore_checkpoint(self) -> None:
        schedule = getattr(self._learning_rate_scheduler, "__dict__", {})
        lengths = {key: schedule[key] for key in _SCHEDULE_LENGTHS if key in schedule}
        average = self._moving_average and self._moving_average.state_dict()
        try:
            super()._maybe_restore_checkpoint()
        except ValueError as error:
            raise InputError(
                f"This run began by training other weights than it would now ({error}). "
                "Start a new run from its model."
            ) from error
        schedule.update(lengths)
        if average:  # AllenNLP would go on averaging the checkpoint's copy of the weights.
            loaded = self._moving_average.state_dict()["shadows"]
            for shadow, saved in zip(average["shadows"].values(), loaded.values()):
                shadow.copy_(saved)
            self._moving_average.load_state_dict(average)
        epochs = self._start_after_epochs_completed
        if epochs or self._start_after_batches_in_epoch_completed:
            self._resume(epochs, at_epochs_end=not self._start_after_batches_in_epoch_completed)
        elif self._serialization_dir:
            RunFolder(self._serialization_dir).refuse_to_start_again()

    def _resume(self, epochs: int, at_epochs_end: bool) -> None:
        """Do what follows an epoch's checkpoint, since the run may have been killed before that."""
        begun = epochs if at_epochs_end else epochs + 1
        if self._num_epochs < begun:
            raise InputError(
                f"trainer.num_epochs is {self._num_epochs}, but this run has reached epoch {begun}."
            )
        if at_epochs_end and self._metric_tracker.should_stop_early():
            logger.info("This run has used up its patience. Raise trainer.patience to go on.")
            self._num_epochs = epochs
        run = RunFolder(self._serialization_dir)
        # The name in the checkpoint lags one epoch behind, and is wrong if the folder has moved.
        best = run.folder / "best.th"
        is_best = at_epochs_end and run.metrics(epochs).get("best_epoch") == epochs - 1
        self._best_model_filename = str(best) if is_best or best.exists() else None
        if not is_best or not self._primary:
            return
        if self._moving_average:
            self._moving_average.assign_average_value()
            self._save_model_state(str(best))
            self._moving_average.restore()
        else:
            with new_file(best, force=True) as temporary:
                hardlink_or_copy(self._checkpointer.find_latest_checkpoint()[0], temporary)


class ShardedTrainer(RunTrainer):
    """Each process saves its own share of the optimiser's state, and reads its own of a model."""

    _grad_norm: Any
    _primary: bool

    def train(self) -> Dict[str, Any]:
        self._checkpointer.state_is_sharded = True
        if self._grad_norm is True:  # AllenNLP would report the norm of one process's share.
            self._grad_norm = math.inf
        return super().train()

    def get_checkpoint_state(self) -> Any:
        """AllenNLP would give it to the first process alone."""
        was_primary, self._primary = self._primary, True
        try:
            return super().get_checkpoint_state()
        finally:
            self._primary = was_primary

    def _maybe_restore_checkpoint(self) -> None:
        super()._maybe_restore_checkpoint()
        mark_as_shares(self.optimizer)

    def _load_model_state(self, path: str) -> None:
        self._ddp_wrapped_model.load_state_dict(read_weight_file(Path(path)))


def _check_patterns(model: Any, keys: Dict[str, Any]) -> None:
    """AllenNLP would train on, without what a pattern that matches nothing was meant to do."""
    block = getattr(keys.get("optimizer"), "_params", None)  # It may be a type's bare name.
    groups = getattr(block, "params", {}).get("parameter_groups") or []
    penalties = getattr(model._regularizer, "_regularizers", [])
    names = [name for name, _ in model.named_parameters()]
    for key, pattern in [
        *(("trainer.no_grad", pattern) for pattern in keys.get("no_grad") or []),
        *(("trainer.optimizer.parameter_groups", each) for group in groups for each in group[0]),
        *(("model.regularizer", pattern) for pattern, _ in penalties),
    ]:
        try:
            if not any(re.search(pattern, name) for name in names):
                raise re.error(f"it matches no weight, such as {names[0]} or {names[-1]}")
        except re.error as error:
            raise InputError(f"{key} has the pattern {pattern!r}, but {error}.") from None
