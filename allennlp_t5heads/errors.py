"""How users hear of a mistake in what they gave us: by one kind of error, or one warning."""

import logging
from functools import lru_cache

from allennlp.common.checks import ConfigurationError


class InputError(ConfigurationError):
    """A file, checkpoint, key or flag is wrong. The message names it and the remedy."""


@lru_cache(maxsize=None)
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
