"""Hand freed memory back to the system, where the C library would keep it."""

import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps small freed blocks, and never builds a very large one from them."""
    if sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none
        if trim is not None:
            trim(0)
