"""What AllenNLP's trainer does in addition for our models, whether or not a config asks."""

from functools import wraps
from typing import Any, Dict

from allennlp.training import GradientDescentTrainer

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.training.data_record import check_data_is_unchanged
from allennlp_t5heads.training.report import Report
from allennlp_t5heads.training.run_folder import RunFolder
from allennlp_t5heads.training.stopping import SaveOnSignal

_stock_build = GradientDescentTrainer.from_partial_objects.__func__
_stock_train = GradientDescentTrainer.train
_stock_batch_outputs = GradientDescentTrainer.batch_outputs


def _is_ours(model: Any) -> bool:
    return isinstance(getattr(model, "t5", None), EncoderDecoder)


@wraps(_stock_build)  # Its signature is the config's schema.
def _build(cls: type, model: Any, *args: Any, **kwargs: Any) -> GradientDescentTrainer:
    try:
        return _stock_build(cls, model, *args, **kwargs)
    except ValueError as error:  # how optimisers and schedulers refuse a setting
        if not _is_ours(model):
            raise
        raise InputError(f"A setting in `trainer` is wrong: {error}") from error


def _train(trainer: GradientDescentTrainer) -> Dict[str, Any]:
    if not _is_ours(trainer.model) or trainer._serialization_dir is None:
        return _stock_train(trainer)
    run = RunFolder(trainer._serialization_dir)
    check_data_is_unchanged(run, writes=trainer._primary)
    # At the end, because a checkpoint stores the callbacks' states by position.
    for kind in (Report, SaveOnSignal):
        if not any(isinstance(callback, kind) for callback in trainer._callbacks):
            trainer._callbacks = [*trainer._callbacks, kind(str(run.folder))]
    metrics = _stock_train(trainer)
    if "epoch" not in metrics:  # A recovered run that had no epoch left knows only its best.
        metrics = {**run.last_metrics(), **metrics}
    return metrics


def _batch_outputs(trainer: GradientDescentTrainer, *args: Any, **kwargs: Any) -> Dict[str, Any]:
    if _is_ours(trainer.model):
        trainer.model.optimizer_steps = trainer._total_batches_completed
    return _stock_batch_outputs(trainer, *args, **kwargs)


GradientDescentTrainer.from_partial_objects = classmethod(_build)
GradientDescentTrainer.train = _train
GradientDescentTrainer.batch_outputs = _batch_outputs
