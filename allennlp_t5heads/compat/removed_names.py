"""Lends AllenNLP the names that it imports and that newer libraries no longer have."""

from contextlib import contextmanager
from importlib import import_module
from typing import Any, Iterator, NoReturn

import huggingface_hub
import transformers

from allennlp_t5heads.compat.adamw import AdamW


@contextmanager
def _lent(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while only, so that other code sees the library as it is."""
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)


def _refuse_push(*args: Any, **kwargs: Any) -> NoReturn:
    from allennlp.common.checks import ConfigurationError

    raise ConfigurationError(
        f"push-to-hf cannot work with huggingface_hub {huggingface_hub.__version__}, which has no "
        "Repository class. Upload with `hf upload REPOSITORY model.tar.gz` instead."
    )


def repair() -> None:
    """Import the parts of AllenNLP that need a removed name."""
    if not hasattr(huggingface_hub, "Repository"):
        with _lent(huggingface_hub, HfFolder=None, Repository=None):
            pushing = import_module("allennlp.common.push_to_hf")
        for module in (pushing, import_module("allennlp.common")):
            module.push_to_hf = _refuse_push  # type: ignore[attr-defined]
    if not hasattr(transformers, "AdamW"):
        # On the module's class, because transformers replaces the module itself in later imports.
        with _lent(type(transformers), AdamW=AdamW):
            import_module("allennlp.training.optimizers")
