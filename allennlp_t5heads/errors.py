"""The one error that stands for a mistake in what the user gave us."""

from allennlp.common.checks import ConfigurationError


class InputError(ConfigurationError):
    """A file, checkpoint, key or flag is wrong. The message names it and the remedy."""
