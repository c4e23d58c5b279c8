"""Tells our models from other people's, for which AllenNLP's commands stay as they are."""

from typing import Any, Mapping

from allennlp.common.checks import ConfigurationError
from allennlp.models import Model

from allennlp_t5heads.checkpoints.opening import OtherModelError, open_source
from allennlp_t5heads.checkpoints.stored_config import only_registered_parts
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.model import T5HeadsModel


def is_our_config(config: Mapping[str, Any]) -> bool:
    keys = config.get("model")
    keys = keys if isinstance(keys, dict) else {"type": keys}
    if keys.get("type") == "from_archive":
        return is_our_model(str(keys.get("archive_file")))
    try:
        return issubclass(Model.resolve_class_name(str(keys.get("type")))[0], T5HeadsModel)
    except ConfigurationError:
        return False


def is_our_model(name: str) -> bool:
    """True unless `name` is an AllenNLP archive or run folder of another kind of model."""
    try:
        with open_source(name, with_weights=False) as source:
            config = source.config
    except InputError as error:  # If it is broken, opening it will explain.
        return not isinstance(error, OtherModelError)
    with only_registered_parts(name):
        return is_our_config(config)
