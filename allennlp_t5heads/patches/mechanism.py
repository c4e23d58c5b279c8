"""The two ways to change an attribute of another library: for good, and for a moment."""

import inspect
import sys
from functools import wraps
from importlib import import_module
from typing import Any, ContextManager, Tuple
from unittest import mock


def patch(name: str, replacement: Any) -> None:
    """A function is called with the stock one first, and then with that one's arguments."""
    owner, attribute = _owner_of(name)
    stock = inspect.getattr_static(owner, attribute, None)
    is_decorated = isinstance(stock, (classmethod, staticmethod))
    function = stock.__func__ if is_decorated else stock  # type: ignore[union-attr]

    @wraps(function or replacement)  # AllenNLP reads a signature as a config's schema.
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(function, *args, **kwargs)

    value = patched if callable(replacement) else replacement
    setattr(owner, attribute, type(stock)(value) if is_decorated else value)  # type: ignore
    if inspect.ismodule(owner) and inspect.isfunction(stock) and stock.__module__ == owner.__name__:
        # The library's other modules may have imported the function by now.
        for other, module in list(sys.modules.items()):
            if other.startswith(name.partition(".")[0]) and vars(module).get(attribute) is stock:
                setattr(module, attribute, value)


def lend(name: str, value: Any) -> ContextManager:
    """Afterwards, other code sees the library as it is."""
    return mock.patch.object(*_owner_of(name), value, create=True)


def _owner_of(name: str) -> Tuple[Any, str]:
    first, *path, attribute = name.split(".")
    owner = import_module(first)
    for part in path:
        owner = getattr(owner, part, None) or import_module(f"{owner.__name__}.{part}")
    return owner, attribute
