"""Chooses what runs a model: the engine wherever it can, and otherwise the modules."""

import logging
from contextlib import suppress
from functools import lru_cache
from typing import Optional
from weakref import WeakKeyDictionary

from torch import nn

from allennlp_t5heads.decoding.module_runner import ModuleRunner
from allennlp_t5heads.engine.library import Library, chosen_library
from allennlp_t5heads.engine.native import Engine
from allennlp_t5heads.engine.rows import Runner
from allennlp_t5heads.engine.weights import Copies, UnsupportedError, Weights, narrowed
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.linear import Linear, is_plain
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

logger = logging.getLogger(__name__)

_copies: "WeakKeyDictionary[EncoderDecoder, Copies]" = WeakKeyDictionary()


def runner_for(module: EncoderDecoder, precision: str, vocabulary: int) -> Runner:
    """A runner for the module as it is now, which offers only the first `vocabulary` ids."""
    library = _library_for(module)
    with suppress(UnsupportedError):
        if library is not None:
            copies = _copies.setdefault(module, Copies())
            return Engine(module, Weights(module, precision, vocabulary, library, copies))
    if precision == "int8" and module.held_precision != "int8":
        _warn_of_float32()
    return ModuleRunner(module, precision, vocabulary)


def _library_for(module: EncoderDecoder) -> Optional[Library]:
    return chosen_library() if module.device.type == "cpu" else None


def narrow(module: EncoderDecoder, precision: str) -> None:
    """Let a module that will only predict hold its blocks' weights in `precision` alone."""
    library, held = _library_for(module), module.held_precision
    if held not in (precision, "float32"):
        raise InputError(
            f"This archive stores its weights in {held}, so it cannot predict in {precision}. "
            "Leave the precision out, or use the model that it was made from."
        )
    if held == precision or not module.geometry.has_t5_attention:
        return
    if precision == "int8" and library is None:
        return
    for block in (*module.encoder.blocks, *module.decoder.blocks):
        for parent in [part for part in block.modules() if not isinstance(part, nn.Linear)]:
            for name, layer in parent.named_children():
                if is_plain(layer, Linear):
                    setattr(parent, name, narrowed(layer, precision, library))


def forget(module: EncoderDecoder) -> None:
    """Free the engine's copies of the module's weights."""
    _copies.pop(module, None)


@lru_cache(maxsize=None)
def _warn_of_float32() -> None:
    logger.warning("Only the engine has int8, and torch is running this model, so in float32.")
