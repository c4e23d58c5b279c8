"""Keeps AllenNLP's checkpointer and its `wandb` callback working with today's libraries."""

import secrets
from importlib.util import find_spec
from typing import Any

import numpy
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.training import Checkpointer
from allennlp.training.callbacks import WandBCallback

_stock_load_checkpoint = Checkpointer.load_checkpoint
_stock_start_wandb = WandBCallback.on_start


def _load_checkpoint(checkpointer: Checkpointer) -> Any:
    """Schedulers and metrics leave numpy floats in the state, which torch refuses since 2.6."""
    number = numpy.float64(0)
    builders: Any = [number.__reduce__()[0], numpy.dtype, type(number.dtype)]
    with torch.serialization.safe_globals(builders):
        return _stock_load_checkpoint(checkpointer)


def _start_wandb(callback: WandBCallback, *args: Any, **kwargs: Any) -> None:
    if find_spec("wandb") is None:
        raise ConfigurationError("The wandb callback needs its library. Run: pip install wandb")
    # AllenNLP would ask wandb.util.generate_id, which is gone.
    callback._run_id = callback._run_id or secrets.token_hex(4)
    _stock_start_wandb(callback, *args, **kwargs)


def repair() -> None:
    """Put the replacements in place."""
    WandBCallback.on_start = _start_wandb
    if hasattr(torch.serialization, "safe_globals"):
        Checkpointer.load_checkpoint = _load_checkpoint
