"""Loads allennlp_t5heads as soon as a program imports AllenNLP, and does nothing before.

allennlp_t5heads.pth runs `install()` whenever Python starts, so this file imports only what
is built in or loaded already. ALLENNLP_T5HEADS_AUTOLOAD=0 turns it off.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would cost more than the whole hook
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class AllenNLPWatcher:
    """A finder that leaves the search to the others, and loads the plugin after AllenNLP."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # The plugin imports parts of allennlp-models, so it must load before any is half imported.
        if name not in ("allennlp", "allennlp_models"):
            return None
        from importlib.machinery import PathFinder

        # Asking only the later finders cannot loop with another hook that delegates as we do.
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]  # type: ignore[arg-type]
        specs = (getattr(finder, "find_spec", PathFinder.find_spec)(name, path) for finder in later)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = PluginLoader(spec.loader)
        return spec


class PluginLoader:
    """AllenNLP's own loader, followed by the import of the plugin."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._loader
        if is_our_command():
            with __import__("allennlp_t5heads_deferral").quick_start():
                self._load(module)
        else:
            self._load(module)

    def _load(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        __import__("allennlp_t5heads")


def is_our_command() -> bool:
    """Whether this process is `allennlp ...` or `python -m allennlp ...`, and no other program."""
    program = getattr(sys.modules["__main__"], "__file__", None) or ""
    if os.path.basename(program) == "__main__.py":
        program = os.path.dirname(program)
    if not program and sys.argv[:1] == ["-m"] and hasattr(sys, "orig_argv"):
        program = sys.orig_argv[-len(sys.argv)]  # Python is still looking for this module.
    return os.path.basename(program) in ("allennlp", "allennlp.exe", "allennlp-script.py")


def install() -> None:
    """Start watching, unless the user has turned the hook off."""
    if os.environ.get("ALLENNLP_T5HEADS_AUTOLOAD") != "0" and AllenNLPWatcher not in sys.meta_path:
        sys.meta_path.insert(0, AllenNLPWatcher)
