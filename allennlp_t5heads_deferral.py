"""The `allennlp` command's quick start. No other program gets it.

It puts off the libraries that AllenNLP imports at once and our models never use.
They take more than half of a short command's time. Within `deferring()`, such an import gives
AllenNLP's module a stand-in, which imports the real thing when it is first used. Other code's
imports, and `sys.modules`, are left alone.
"""

import atexit
import builtins
import gc
import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, Iterator, Tuple

from allennlp_t5heads_hook import is_our_command

_QUICK_COMMANDS = {"evaluate", "predict", "t5heads"}
_IMPORTERS = ("allennlp", "allennlp_models")
_LIBRARIES = "ftfy h5py nltk scipy sklearn spacy tensorboardX torchvision transformers".split()
# AllenNLP subclasses transformers' optimisers, whose module would bring in peft and every model.
_INDIRECT = ("transformers.trainer_utils", "peft")

_is_deferring = False
has_deferred = False


class StandIn:
    """For `package.attributes[0].attributes[1]...`, once `module` has been imported."""

    def __init__(self, module: str, package: str, attributes: Tuple[str, ...] = ()) -> None:
        self._target = module, package, attributes

    def _real(self) -> Any:
        module, package, attributes = self._target
        import_module(module)
        found = import_module(package)
        for name in attributes:
            if not hasattr(found, name):
                import_module(f"{found.__name__}.{name}")
            found = getattr(found, name)
        return found

    def __getattr__(self, name: str) -> Any:
        if not _is_deferring:
            return getattr(self._real(), name)
        if name.startswith("_"):  # `typing` probes the names in annotations.
            raise AttributeError(name)
        module, package, attributes = self._target
        return StandIn(module, package, (*attributes, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real()(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._real()[key]

    def __instancecheck__(self, instance: Any) -> bool:
        # Nothing is an instance of a class that has not been imported.
        return self._target[0] in sys.modules and isinstance(instance, self._real())

    def __mro_entries__(self, bases: Any) -> Tuple[type]:
        return (self._real(),)


@contextmanager
def quick_start() -> Iterator[None]:
    with collector_at_rest(), deferring() if _QUICK_COMMANDS & {*sys.argv[1:2]} else nullcontext():
        yield


@contextmanager
def collector_at_rest() -> Iterator[None]:
    """For AllenNLP's imports, which make a million objects that live until exit.

    Searching them for garbage again and again takes a third of a short command.
    """
    if not (is_our_command() and gc.isenabled()):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or libraries that count their objects report a leak


@contextmanager
def deferring() -> Iterator[None]:
    global _is_deferring, has_deferred
    stock_import, was_deferring = builtins.__import__, _is_deferring

    def defer(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        importer, library = (globals or {}).get("__name__", ""), name.partition(".")[0]
        is_wanted = library in _LIBRARIES and importer.partition(".")[0] in _IMPORTERS
        if _is_deferring and not level and (is_wanted or (importer, name) == _INDIRECT):
            return StandIn(name, name if fromlist else library)
        return stock_import(name, globals, locals, fromlist, level)

    builtins.__import__, _is_deferring, has_deferred = defer, True, True
    try:
        yield
    finally:
        _is_deferring = was_deferring
        if builtins.__import__ is defer:
            builtins.__import__ = stock_import


def import_deferred() -> None:
    """Replace every stand-in with the real thing."""
    global has_deferred
    has_deferred = False
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _IMPORTERS or name == _INDIRECT[0]:
            stand_ins = {key: v for key, v in vars(module).items() if type(v) is StandIn}
            vars(module).update({key: stand_in._real() for key, stand_in in stand_ins.items()})
