"""Tells our models from other people's, for which AllenNLP's commands and archives stay its own."""

import os
from typing import Any, Mapping

from allennlp.common import plugins
from allennlp.common.checks import ConfigurationError
from allennlp.models import Model

import allennlp_t5heads_deferral as deferral
from allennlp_t5heads.checkpoints.opening import OtherModelError, open_source
from allennlp_t5heads.checkpoints.stored_config import as_block, only_registered_parts
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.model import T5HeadsModel


def is_our_config(config: Mapping[str, Any]) -> bool:
    keys = as_block(config.get("model"))
    if keys.get("type") == "from_archive":
        return is_our_model(str(keys.get("archive_file")))
    return _is_our_type(keys.get("type"))


def _is_our_type(name: Any) -> bool:
    try:
        return issubclass(Model.resolve_class_name(str(name))[0], T5HeadsModel)
    except ConfigurationError:
        return False


def is_our_model(name: str) -> bool:
    """True unless `name` is an AllenNLP archive or run folder of another kind of model."""
    if not is_stored(name):
        return True
    try:
        with open_source(name, with_weights=False) as source:
            config = source.config
    except InputError as error:  # If it is broken, opening it will explain.
        return not isinstance(error, OtherModelError)
    with only_registered_parts(name):
        return _is_our_type(as_block(config.get("model")).get("type"))


def import_waiting_plugins() -> None:
    """For a quick start, AllenNLP's other parts wait until a model or a config needs one."""
    if deferral.has_deferred:
        with deferral.collector_at_rest():
            deferral.import_deferred()
            plugins.import_plugins()


def is_stored(name: PathLike) -> bool:
    """False for a name on the hub, which is never taken for an AllenNLP model."""
    return os.path.exists(os.path.expanduser(name)) or "://" in str(name)
