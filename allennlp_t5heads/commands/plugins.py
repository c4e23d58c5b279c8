"""A quick start: commands that run our models import other plugins only when they are needed.

AllenNLP would first import every module of its own and of allennlp-models, with their libraries.
"""

import logging
import sys
from importlib.util import find_spec
from typing import Any, Callable, List

from allennlp.common import Params, Registrable, plugins
from allennlp.common.util import push_python_path

import allennlp_t5heads_deferral as deferral
from allennlp_t5heads.commands import terminal
from allennlp_t5heads.errors import InputError


def import_waiting_plugins() -> None:
    if deferral.has_deferred:
        with deferral.collector_at_rest():
            deferral.import_deferred()
            plugins.import_plugins()


def import_plugins_or_wait(stock: Callable) -> None:
    if not terminal.wants_all_logs():
        plugins.logger.setLevel(logging.WARNING)
    # A user's own code gets AllenNLP as it expects it: whole, and before itself.
    lists_a_plugin = set(plugins.discover_plugins()) - {"allennlp_t5heads"}
    if not deferral.has_deferred:
        with deferral.collector_at_rest():
            stock()
    elif lists_a_plugin or any(word.startswith("--inc") for word in sys.argv):
        import_waiting_plugins()


def include_package(stock: Callable, name: str) -> None:
    package = name.partition(".")[0]
    with push_python_path("."):
        if not package or not (package in sys.modules or find_spec(package)):
            raise InputError(f"--include-package {name} is neither in this folder nor installed.")
    stock(name)


def pop_choice(
    stock: Callable, params: Params, key: str, choices: List[Any], *args: Any, **kwargs: Any
) -> Any:
    if deferral.has_deferred and key in params and params.params[key] not in choices:
        registries = [names for names in Registrable._registry.values() if {*names} == {*choices}]
        import_waiting_plugins()
        choices = [name for names in registries for name in names] or choices
    return stock(params, key, choices, *args, **kwargs)


def resolve_class_name(stock: Callable, cls: type, name: str) -> Any:
    if name not in Registrable._registry[cls]:
        import_waiting_plugins()
    return stock(cls, name)
