"""Warnings that AllenNLP and its dependencies print on every run, about their own upkeep."""

import warnings


def repair() -> None:
    """Silence these messages and no others."""
    warnings.filterwarnings("ignore", "pkg_resources is deprecated", module=r"rouge\.")
    warnings.filterwarnings("ignore", "You are using a .*Python version", module=r"google\.")
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\..* is deprecated", module=r"allennlp\.")
