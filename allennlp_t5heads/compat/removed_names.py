"""Lends AllenNLP the names that it imports and that newer libraries no longer have."""

import inspect
from functools import wraps
from importlib import import_module
from typing import Any, NoReturn
from unittest import mock

import huggingface_hub
import torch
import transformers

from allennlp_t5heads.compat.adamw import AdamW


def _refuse_push(*args: Any, **kwargs: Any) -> NoReturn:
    from allennlp.common.checks import ConfigurationError

    raise ConfigurationError(
        f"push-to-hf cannot work with huggingface_hub {huggingface_hub.__version__}, which has no "
        "Repository class. Upload with `hf upload REPOSITORY model.tar.gz` instead."
    )


def _drop_verbose_from_plateau_scheduler() -> None:
    from allennlp.training.learning_rate_schedulers import ReduceOnPlateauLearningRateScheduler

    stock_init = ReduceOnPlateauLearningRateScheduler.__init__
    torch_class = torch.optim.lr_scheduler.ReduceLROnPlateau

    def without_verbose(*args: Any, verbose: bool, **kwargs: Any) -> Any:
        return torch_class(*args, **kwargs)

    @wraps(stock_init)  # its signature is the config's schema
    def init(*args: Any, **kwargs: Any) -> None:
        with mock.patch("torch.optim.lr_scheduler.ReduceLROnPlateau", without_verbose):
            stock_init(*args, **kwargs)

    ReduceOnPlateauLearningRateScheduler.__init__ = init


def repair() -> None:
    """Lend each name only while AllenNLP needs it, so that other code sees the library as it is."""
    if not hasattr(huggingface_hub, "Repository"):
        with mock.patch.multiple(huggingface_hub, create=True, HfFolder=None, Repository=None):
            pushing = import_module("allennlp.common.push_to_hf")
        for module in (pushing, import_module("allennlp.common")):
            module.push_to_hf = _refuse_push  # type: ignore[attr-defined]
    if not hasattr(transformers, "AdamW"):
        # On the module's class, because transformers replaces the module itself in later imports.
        with mock.patch.object(type(transformers), "AdamW", AdamW, create=True):
            import_module("allennlp.training.optimizers")
    if "verbose" not in inspect.signature(torch.optim.lr_scheduler.ReduceLROnPlateau).parameters:
        _drop_verbose_from_plateau_scheduler()
