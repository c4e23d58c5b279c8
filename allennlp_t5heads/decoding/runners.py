"""Chooses what runs a model."""

from allennlp_t5heads.decoding.module_runner import ModuleRunner
from allennlp_t5heads.decoding.rows import Runner
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder


def runner_for(module: EncoderDecoder, precision: str, vocabulary: int) -> Runner:
    """A runner that offers only the first `vocabulary` ids."""
    return ModuleRunner(module, precision, vocabulary)


def forget(module: EncoderDecoder) -> None:
    """Free whatever was prepared for the module."""
