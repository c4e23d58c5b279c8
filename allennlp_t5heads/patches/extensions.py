"""Where our code stands in for AllenNLP's, because no registry leads there."""

import logging
import os
import pkgutil
import sys
from glob import glob
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable, List, Optional, Set

from allennlp.common import Params, Registrable, plugins
from allennlp.common.util import push_python_path
from allennlp.models import Archive

import allennlp_t5heads_deferral as deferral
from allennlp_t5heads.checkpoints import archive_run, open_model, stored_config
from allennlp_t5heads.checkpoints.adapter import ADAPTER_CONFIG
from allennlp_t5heads.commands import error_exit, terminal
from allennlp_t5heads.commands.ownership import import_waiting_plugins, is_our_model, is_stored
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.compat.serialization import HAS_WEIGHTS_ONLY
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.patches.mechanism import lend, patch
from allennlp_t5heads_hook import is_our_command


def _is_inside_model() -> bool:
    """AllenNLP trusts the working directory, but a model's folder may be a stranger's."""
    if not any(map(os.path.isfile, ("config.json", ADAPTER_CONFIG))):
        return False
    is_named = any(os.path.isdir(word) and os.path.samefile(word, ".") for word in sys.argv[1:])
    return is_named or any(map(glob, ("*.safetensors", "*_model*.bin", "*.th", "model.tar.gz")))


def _import_plugins_or_wait(stock: Callable) -> None:
    if not terminal.wants_all_logs():
        plugins.logger.setLevel(logging.WARNING)
    # A user's own code gets AllenNLP as it expects it: whole, and before itself.
    lists_a_plugin = set(plugins.discover_plugins()) - {"allennlp_t5heads"}
    if lists_a_plugin and _is_inside_model() and os.path.isfile(plugins.LOCAL_PLUGINS_FILENAME):
        raise InputError(
            f"This folder holds a model, and its {plugins.LOCAL_PLUGINS_FILENAME} would run code. "
            "Work from another folder. If you trust the code, name it with --include-package."
        )
    if not deferral.has_deferred:
        with deferral.collector_at_rest():
            stock()
    elif lists_a_plugin or any(word.startswith("--inc") for word in sys.argv):
        import_waiting_plugins()


def _import_tree(name: str, exclude: Optional[Set[str]]) -> None:
    """AllenNLP's own walk would run the working directory's data.py or checklist.py."""
    # Where their library is installed, `allennlp.commands` has imported the checklists already.
    if name not in {"allennlp.confidence_checks.task_checklists", *(exclude or ())}:
        for child in pkgutil.iter_modules(getattr(import_module(name), "__path__", [])):
            if not child.name.startswith(("_", "test")):
                _import_tree(f"{name}.{child.name}", exclude)


def _import_installed(stock: Callable, name: str, exclude: Optional[Set[str]] = None) -> None:
    """allennlp-models fetches NLTK data for NarrativeQA on import, with no time limit."""
    if is_our_command() and _is_inside_model() and os.getcwd() in sys.path:
        sys.path.remove(os.getcwd())  # AllenNLP has just put it there.
    with lend("nltk.download", lambda *args, **kwargs: False):
        _import_tree(name, exclude)


def _import_own(stock: Callable, package_name: str, exclude: Optional[Set[str]] = None) -> None:
    with push_python_path("."):
        _import_tree(package_name, exclude)


def _include_package(stock: Callable, name: str) -> None:
    package = name.partition(".")[0]
    with push_python_path("."):
        if not package or not (package in sys.modules or find_spec(package)):
            raise InputError(f"--include-package {name} is neither in this folder nor installed.")
    stock(name)


def _pop_choice(
    stock: Callable, params: Params, key: str, choices: List[Any], *args: Any, **kwargs: Any
) -> Any:
    if deferral.has_deferred and key in params and params.params[key] not in choices:
        registries = [names for names in Registrable._registry.values() if {*names} == {*choices}]
        import_waiting_plugins()
        choices = [name for names in registries for name in names] or choices
    return stock(params, key, choices, *args, **kwargs)


def _resolve_class_name(stock: Callable, cls: type, name: str) -> Any:
    if name not in Registrable._registry[cls]:
        import_waiting_plugins()
    return stock(cls, name)


def _archive_model(stock: Callable, serialization_dir: PathLike, **kwargs: Any) -> str:
    if is_our_model(str(serialization_dir)):
        return str(archive_run(serialization_dir))
    return stock(serialization_dir, **kwargs)


def _load_archive(stock: Callable, archive_file: PathLike, *args: Any, **kwargs: Any) -> Archive:
    """Any stored model is opened as data, also by `Predictor.from_path`."""
    if is_stored(archive_file):
        return open_model(archive_file, *args, **{**kwargs, "any_model": True, "may_train": True})
    return stock(archive_file, *args, **kwargs)


def _build_training(stock: Callable, cls: type, *args: Any, **keys: Any) -> Any:
    """Tells our reader whether it reads for training or for scoring, which AllenNLP does not.

    Data that is checked here is not checked again by each loader worker in each epoch.
    """
    device = getattr(keys.get("trainer"), "_params", {}).get("cuda_device", None)
    if isinstance(device, int):  # before any data is read, and before the processes meet on it
        require_device(device)
    reader = keys.get("dataset_reader")
    data, learnt = keys.get("train_data_path"), {}
    scoring = keys.get("validation_dataset_reader") or reader
    if isinstance(reader, T5HeadsReader):
        keys["dataset_reader"] = reader = reader.with_parts_of(data)
        learnt = reader.learn_task(data)
    if isinstance(scoring, T5HeadsReader):
        scoring = scoring.with_parts_of(data).knowing(learnt).for_evaluation()
        for path in filter(None, map(keys.get, ("validation_data_path", "test_data_path"))):
            scoring.summarize(path)
        keys["validation_dataset_reader"] = scoring
    return stock(cls, *args, **keys)


patch("allennlp.commands.main", error_exit.main)
patch("allennlp.common.util.import_module_and_submodules", _import_own)
patch("allennlp.commands.import_module_and_submodules", _include_package)
patch("allennlp.commands.import_plugins", _import_plugins_or_wait)
patch("allennlp.common.Registrable.resolve_class_name", stored_config.resolve_class_name)
patch("allennlp.common.Params.pop_choice", _pop_choice)
patch("allennlp.common.Registrable.resolve_class_name", _resolve_class_name)
patch("allennlp.common.plugins.import_module_and_submodules", _import_installed)

patch("allennlp.common.logging.prepare_global_logging", terminal.prepare_logging)
patch("allennlp.common.Tqdm.tqdm", terminal.progress_bar)

patch("allennlp.commands.train.archive_model", _archive_model)
patch("allennlp.models.archival.load_archive", _load_archive)
patch("allennlp.common.util.spacy_download", stored_config.download_spacy)
patch("transformers.dynamic_module_utils.input", stored_config.ask_about_code)
if not HAS_WEIGHTS_ONLY:
    patch("torch.load", stored_config.load_only_tensors)
    patch("torch.jit.load", stored_config.load_script)
    patch("pickle.load", stored_config.unpickle_only_tensors)

patch("allennlp.commands.train.TrainModel.from_partial_objects", _build_training)
