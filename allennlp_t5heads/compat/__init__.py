"""All that our own code does differently for a library's version, or for a system."""

import ctypes
import sys
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from allennlp_t5heads.errors import InputError


def import_stock_t5() -> None:
    """Let allennlp-models register its `t5` now: it would refuse to do so after ours."""
    import_module("allennlp_models.generation.models.t5")


def import_peft() -> ModuleType:
    """It takes seconds to import, and does not run on the classic stack."""
    try:
        import peft
    except ImportError as error:
        raise InputError(
            f"model.lora needs the peft library, which cannot be imported here ({error}). It runs "
            "on the current stack (Python 3.11 or later), not on the classic one. Train there, or "
            "remove model.lora; the trained archive works on both."
        ) from error
    return peft


def import_llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise InputError(
            "json_schema and regex need the llguidance library, which cannot be imported here "
            f"({error}). It runs on the current stack (Python 3.11 or later), not on the classic "
            "one. Predict there, or leave the option out."
        ) from error
    return llguidance


def unescaped_cell(text: str) -> str:
    """Early calamines leave a workbook's _xHHHH_ in the text."""
    from openpyxl.utils.escape import unescape

    is_early = version("python-calamine").startswith(("0.4.", "0.5."))
    return unescape(text) if is_early else text


def shapes_text() -> bool:
    """Whether matplotlib joins and reorders letters, as Arabic and Devanagari need (from 3.11)."""
    from matplotlib import ft2font

    return hasattr(ft2font, "__libraqm_version__")


def release_freed_memory() -> None:
    """glibc keeps small freed blocks, and never builds a very large one from them."""
    if sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none
        if trim is not None:
            trim(0)
