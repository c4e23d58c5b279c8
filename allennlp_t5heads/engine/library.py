"""Finds the build of the engine that suits this processor, and mirrors the types of engine.h."""

import ctypes
import hashlib
import logging
import os
from ctypes import c_double, c_int64, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import Any, List, Optional, Sequence

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.integers import Panels

logger = logging.getLogger(__name__)

KERNELS = ("avx512", "avx2", "neon", "portable")  # the quickest first
VARIABLE = "ALLENNLP_T5HEADS_KERNELS"
FLOAT32, BFLOAT16, BYTES, WIDENED_BYTES, WORDS = range(5)
ROOMS = 7


def _struct(*groups: Any) -> Any:
    """A C struct, from pairs of a type and the names of its fields."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


Matrix = _struct((c_void_p, "weights scales bias"), (c_int64, "inputs outputs format"))
Norm = _struct((c_void_p, "gain bias"), (c_double, "epsilon"))
Attention = _struct(
    (Norm, "before after"),
    (Matrix, "query key value output"),
    (c_void_p, "bias"),
    (c_double, "scale"),
    (c_int64, "heads key_size value_size reach narrow offset"),
)
FeedForward = _struct(
    (Norm, "before after"), (Matrix, "widen values narrow"), (c_int64, "activation")
)
Layer = _struct((Attention, "own cross"), (FeedForward, "feed_forward"))
Stack = _struct((ctypes.POINTER(Layer), "layers"), (Norm, "last"), (c_int64, "depth width"))
OutputLayer = _struct(
    (Matrix, "screen"),
    (c_void_p, "exact"),
    (c_double, "scale coarsest"),
    (c_int64, "offered spare"),
)
Work = _struct(
    (c_void_p, "hidden groups columns path_ends"),
    (c_void_p * ROOMS, "room"),
    (c_void_p, "row_scales"),
    (c_int64, "rows group_count threads"),
)
Offers = _struct((c_void_p, "asks tokens log_probs normalisers logits blocks"))


class Library:
    """One build. Its calls release the interpreter's lock."""

    def __init__(self, kernels: str, calls: Any, sizes: Sequence[int]) -> None:
        self.kernels, self.calls = kernels, calls
        self.page, self.stretch, self.keys, self.logit_block, panel = sizes[:5]
        self.byte_bits = sizes[5]  # of the weights that BYTES may have
        pairs = Panels(panel, 2)
        self.panels = {BYTES: Panels(panel, 4, sizes[6]), WIDENED_BYTES: pairs, WORDS: pairs}

    @classmethod
    def load(cls, kernels: str, path: Path) -> "Library":
        calls = ctypes.CDLL(str(path))
        return cls(kernels, calls, list((c_int64 * 7).in_dll(calls, "t5_sizes")))

    def format_for(self, bits: int, reads_words: bool = False) -> int:
        if bits > 8:
            return WORDS
        return WIDENED_BYTES if reads_words or bits > self.byte_bits else BYTES


@lru_cache(maxsize=None)
def _built(kernels: str) -> Optional[Library]:
    # setup.py names a build after its sources, so one that they have outgrown is never loaded.
    folder = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.[ch]")))
    path = folder / f"{kernels}.{hashlib.sha256(sources).hexdigest()[:12]}.so"
    return Library.load(kernels, path) if path.exists() else None


@lru_cache(maxsize=None)
def available() -> List[str]:
    """The kernels that were built and that this processor can run, the quickest first."""
    portable = _built("portable")
    if portable is None:
        logger.warning(
            "The native engine is not built, so predicting takes about four times as long. Install "
            "gcc or clang, then install allennlp_t5heads again with pip's --no-cache-dir."
        )
        return []
    return [name for name in KERNELS if portable.calls.t5_can_run(name.encode()) and _built(name)]


def chosen_library() -> Optional[Library]:
    """None stands for torch."""
    name = os.environ.get(VARIABLE) or next(iter(available()), "torch")
    if name != "torch" and name not in available():
        usable = ", ".join([*available(), "torch"])
        raise InputError(f"{VARIABLE} is {name!r}, but can only be one of {usable} here.")
    return None if name == "torch" else _built(name)
