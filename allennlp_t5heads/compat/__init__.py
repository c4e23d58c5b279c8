"""All that depends on a library's version. Importing it repairs AllenNLP, in memory only."""

from importlib import import_module
from importlib.util import find_spec

from allennlp_t5heads_hook import CollectorPaused

INSTALL_COMMAND = "pip install --no-deps allennlp==2.10.1 allennlp-models==2.10.1"

# In this order: the first two act on AllenNLP's own import, and the others need it imported.
_REPAIRS = (
    "import_noise",
    "removed_names",
    "stock_tokenizer",
    "loader_workers",
    "reader_roles",
    "trainer_parts",
)


def import_stock_t5() -> None:
    """Let allennlp-models register its `t5` now: it would refuse to do so after ours."""
    import_module("allennlp_models.generation.models.t5")


def _repair_allennlp() -> None:
    for package in ("allennlp", "allennlp_models"):
        if find_spec(package) is None:
            raise ImportError(f"allennlp_t5heads needs {package}. Run: {INSTALL_COMMAND}")
    with CollectorPaused():
        for name in _REPAIRS:
            import_module(f"{__name__}.{name}").repair()


_repair_allennlp()
