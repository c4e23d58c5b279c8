"""Chooses what runs a model: the engine wherever it can, and otherwise the modules."""

from contextlib import suppress
from typing import Any, Optional
from weakref import WeakKeyDictionary

from allennlp_t5heads.decoding.module_runner import ModuleRunner
from allennlp_t5heads.engine.library import Library, chosen_library
from allennlp_t5heads.engine.native import Engine
from allennlp_t5heads.engine.rows import Runner
from allennlp_t5heads.engine.weights import Copies, UnsupportedError, Weights
from allennlp_t5heads.errors import warn_once
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

_copies: "WeakKeyDictionary[EncoderDecoder, Copies]" = WeakKeyDictionary()


def runner_for(module: EncoderDecoder, precision: str, vocabulary: int) -> Runner:
    """A runner for the module as it is now, which offers only the first `vocabulary` ids."""
    library = library_for(module.device)
    with suppress(UnsupportedError):
        if library is not None:
            copies = _copies.setdefault(module, Copies())
            return Engine(module, Weights(module, precision, vocabulary, library, copies))
    if precision == "int8" and module.held_precision != "int8":
        warn_once("Only the engine has int8, and torch is running this model, so in float32.")
    return ModuleRunner(module, precision, vocabulary)


def library_for(device: Any) -> Optional[Library]:
    return chosen_library() if device.type == "cpu" else None


def forget(module: EncoderDecoder) -> None:
    """Free the engine's copies of the module's weights."""
    _copies.pop(module, None)
