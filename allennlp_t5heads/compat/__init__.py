"""All that depends on a library's version. Importing it repairs AllenNLP, in memory only."""

from importlib import import_module
from importlib.util import find_spec

INSTALL_COMMAND = "pip install --no-deps allennlp==2.10.1 allennlp-models==2.10.1"

for _package in ("allennlp", "allennlp_models"):
    if find_spec(_package) is None:
        raise ImportError(f"allennlp_t5heads needs {_package}. Run: {INSTALL_COMMAND}")

from allennlp_t5heads.compat import removed_names  # noqa: E402

removed_names.repair()  # first, because most of AllenNLP cannot be imported without it

from allennlp_t5heads.compat import stock_tokenizer  # noqa: E402

stock_tokenizer.repair()


def import_stock_t5() -> None:
    """Let allennlp-models register its `t5` now: it would refuse to do so after ours."""
    import_module("allennlp_models.generation.models.t5")
