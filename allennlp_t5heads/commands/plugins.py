"""A quick start: commands that run our models import other plugins only when they are needed.

AllenNLP would first import every module of its own and of allennlp-models, with their libraries.
"""

import logging
import sys
from typing import Any, List
from unittest import mock

from allennlp import commands
from allennlp.common import Params, Registrable, plugins, util

import allennlp_t5heads_deferral as deferral
from allennlp_t5heads.commands import terminal
from allennlp_t5heads_hook import CollectorPaused

_stock_pop_choice = Params.pop_choice
_stock_resolve_class_name = Registrable.resolve_class_name.__func__


def import_waiting_plugins() -> None:
    if deferral.has_deferred:
        _import_plugins()


def _import_plugins() -> None:
    with CollectorPaused():
        deferral.import_deferred()
        plugins.import_plugins()


def _import_plugins_or_wait() -> None:
    if not terminal.wants_all_logs():
        plugins.logger.setLevel(logging.WARNING)
    # A user's own code gets AllenNLP as it expects it: whole, and before itself.
    lists_a_plugin = set(plugins.discover_plugins()) - {"allennlp_t5heads"}
    includes_a_package = any(word.startswith("--inc") for word in sys.argv)
    if lists_a_plugin or includes_a_package or not deferral.has_deferred:
        _import_plugins()


def _pop_choice(params: Params, key: str, choices: List[Any], *args: Any, **kwargs: Any) -> Any:
    if deferral.has_deferred and key in params and params.params[key] not in choices:
        registries = [names for names in Registrable._registry.values() if {*names} == {*choices}]
        import_waiting_plugins()
        choices = [name for names in registries for name in names] or choices
    return _stock_pop_choice(params, key, choices, *args, **kwargs)


def _resolve_class_name(cls: type, name: str) -> Any:
    if name not in Registrable._registry[cls]:
        import_waiting_plugins()
    return _stock_resolve_class_name(cls, name)


def _import_without_downloads(package_name: str, **kwargs: Any) -> None:
    """allennlp-models fetches NLTK data for NarrativeQA on import, with no time limit."""
    with mock.patch("nltk.download"):
        util.import_module_and_submodules(package_name, **kwargs)


commands.import_plugins = _import_plugins_or_wait
plugins.import_module_and_submodules = _import_without_downloads
Params.pop_choice = _pop_choice
Registrable.resolve_class_name = classmethod(_resolve_class_name)
