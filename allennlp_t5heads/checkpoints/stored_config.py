"""A model's config is data that anyone may have written: what it may build, and what it keeps."""

import argparse
import copy
import json
import os
import pickle
import re
import sys
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Collection, Dict, Iterator, Mapping, NamedTuple, Optional, Tuple

from allennlp.common import Params, Registrable
from allennlp.common.params import remove_keys_from_params
from allennlp.data import DatasetReader, TokenIndexer, Tokenizer
from allennlp.models import Model

from allennlp_t5heads.checkpoints.bundle import BUNDLE_FOLDER
from allennlp_t5heads.checkpoints.location import Location, without_fetching
from allennlp_t5heads.compat.serialization import TENSOR_PICKLE
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import READERS

# AllenNLP's parts of these kinds open files and addresses, so a T5 gets only those that it can use.
_OPENING_KINDS = (Model, DatasetReader, Tokenizer, TokenIndexer)
_PARTS_OF_A_T5 = """seq2seq cnn_dm interleaving sharded multitask multitask_shim single_id
    pretrained_transformer pretrained_transformer_mismatched whitespace just_spaces""".split()
_NAMES_A_PLACE = re.compile(
    r"^model\.vocab$|\.(_pretrained|serialization_dir|saved_weights|predicts_on|trust_remote_code)$"
    r"|\.tokenizer_kwargs\..*(file|dir|path|folder|proxies)$"
)
# Another kind of model may have any parts, so only a key's name and its text can tell.
_NAMES_A_FILE = re.compile(r"[._](file|filename|path|dir|directory|folder)s?(\.\d+)?$")
_NAMES_NO_FILE = re.compile(r"\.type$|namespace$|^model\.archive_file$")
_NAMES_A_MODEL = re.compile(r"(model|name|language)\w*$")
_SPACY_PIPELINE = re.compile(r"[a-z]{2,3}_\w+_(sm|md|lg|trf)")
_EVALUATION = ("data_loader", "validation_data_loader", "evaluation")
# No other key is touched, since a user's own part may need its file again.
_LOCAL_PATH = re.compile(
    r"^model\.(model_name|weights_path)$|^\w*dataset_reader\..*(model_name|cache_dir)$"
    r"|^(?!model\.|\w*dataset_reader\.).*(path|file|dir|model_name|transformers|include_in)"
)


class _Guard(NamedTuple):
    origin: str
    given: str  # what the user wrote, as JSON
    is_t5: bool


_guards: ContextVar[Tuple[_Guard, ...]] = ContextVar("guards", default=())


@contextmanager
def only_registered_parts(origin: str, given: Any = None, is_t5: bool = False) -> Iterator[None]:
    """While this lasts, types come from the model `origin`, but for the user's own in `given`."""
    token = _guards.set((*_guards.get(), _Guard(origin, json.dumps(given, default=str), is_t5)))
    try:
        yield
    except (pickle.UnpicklingError, ValueError) as error:
        if isinstance(error.__cause__ or error, pickle.UnpicklingError):
            raise InputError(
                f"{origin} names a file that holds objects other than tensors, which could run "
                "code. If you trust it, load it yourself and save only its state dict."
            ) from error
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{origin} names a model or tokenizer that brings code of its own. If you trust "
                "it, set its trust_remote_code with an override (-o)."
            ) from error
        raise
    finally:
        _guards.reset(token)


def resolve_class_name(stock: Callable, cls: type, name: str) -> Tuple[type, Optional[str]]:
    """Every `type` passes here, also one that is written as a bare text in place of its block."""
    guards = [guard for guard in _guards.get() if json.dumps(name) not in guard.given]
    is_dotted = "." in name and name not in Registrable._registry[cls]
    if guards and is_dotted and not _is_included(name):
        raise InputError(
            f"{guards[0].origin} names the class {name}, but a model may only name registered "
            f"parts. If you trust it, add --include-package {name.partition('.')[0]}; in Python, "
            "register the class under that name."
        )
    found, constructor = stock(cls, name)
    if guards and is_dotted and not (isinstance(found, type) and issubclass(found, cls)):
        raise InputError(f"{guards[0].origin} names {name}, which is not a {cls.__name__}.")
    package = found.__module__.partition(".")[0]
    if any(guard.is_t5 for guard in guards) and issubclass(cls, _OPENING_KINDS):
        is_needed = name in (["t5"] if issubclass(cls, Model) else _PARTS_OF_A_T5)
        if package in ("allennlp", "allennlp_models") and not (is_needed or _is_included(package)):
            raise InputError(
                f"{guards[0].origin} names the {cls.__name__} {name!r}, which is no part of a T5 "
                f"and may open other files. If you trust it, add --include-package {package}."
            )
    return found, constructor


def load_only_tensors(stock: Callable, *args: Any, **keys: Any) -> Any:
    """An old `torch.load`, which a registered part may call on a file that a model names."""
    return stock(*args, **({"pickle_module": TENSOR_PICKLE, **keys} if _guards.get() else keys))


def unpickle_only_tensors(stock: Callable, *args: Any, **keys: Any) -> Any:
    """An old transformers unpickles the vocabulary of one kind of tokenizer."""
    return (TENSOR_PICKLE.load if _guards.get() else stock)(*args, **keys)


def load_script(stock: Callable, *args: Any, **keys: Any) -> Any:
    """An old `torch.load` runs a file of TorchScript, whatever unpickler it is given."""
    if _guards.get():
        raise pickle.UnpicklingError("it is a program in TorchScript")
    return stock(*args, **keys)


def ask_about_code(stock: None, question: str) -> str:
    """transformers would ask whether to run a model's code, and take the data for an answer."""
    return "no" if _guards.get() else input(question)


def download_spacy(stock: Callable, name: str) -> None:
    """AllenNLP would have pip install whatever pipeline a tokenizer names."""
    if guards := _guards.get():
        raise InputError(
            f"{guards[0].origin} needs the spaCy pipeline {name!r}, which is not installed. If "
            "you trust it, install it with `python -m spacy download`."
        )
    stock(name)


def _is_included(name: str) -> bool:
    """Read from the command line, which a training process inherits."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--include-package", action="append", nargs="?", default=[])
    packages = parser.parse_known_args(sys.argv[1:])[0].include_package
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def check_keys(
    config: Mapping[str, Any], origin: str, given: Collection[str] = (), is_t5: bool = True
) -> None:
    """Refuse what would open, write or run something, unless the user has `given` it anew."""
    built = ("model", *READERS, *(() if is_t5 else _EVALUATION))
    blocks = copy.deepcopy({key: config.get(key) for key in built})
    if not is_t5:  # AllenNLP drops the keys that only began its training, such as pretrained_file.
        remove_keys_from_params(Params(as_block(blocks["model"])))
    replaced = tuple(f"{name}." for name in given)
    risky = [
        name
        for block, key, name in _entries(blocks)
        if block[key] and not f"{name}.".startswith(replaced)
        if (_NAMES_A_PLACE.search(name) if is_t5 else _reaches_out(name, block[key]))
    ]
    if risky:
        raise InputError(
            f"{origin} sets {' and '.join(risky)} in its config.json, which could open other files "
            "or run code. If you trust it, give each such key again as an override (-o)."
        )


def _reaches_out(name: str, value: Any) -> bool:
    """Whether a key runs code, or names a file, a folder or an address that is no base model."""
    if name.endswith(".trust_remote_code"):
        return True
    if not isinstance(value, str) or _NAMES_NO_FILE.search(name):
        return False
    if name.endswith(".language") and value.isidentifier() and find_spec(value):
        return not _SPACY_PIPELINE.fullmatch(value)  # spaCy imports any package of that name.
    path = os.path.expanduser(value)
    if name.endswith("model_name") and os.path.isfile(os.path.join(path, "config.json")):
        return False
    # A word such as "ner" may happen to be a folder's name too, and "/" is a common delimiter.
    is_word = value.isidentifier() and not _NAMES_A_MODEL.search(name)
    is_there = os.path.isfile(path) if is_word else os.path.exists(path) and bool(path.strip("./"))
    return is_there or "://" in value or bool(_NAMES_A_FILE.search(name))


def point_at(run: Location, config: Dict[str, Any]) -> None:
    """Have a trained T5 and its readers look up no name, where it has a tokenizer of its own."""
    bundle = run.folder / BUNDLE_FOLDER
    for block, key, name in _entries({key: config.get(key) for key in READERS}):
        is_label = name.endswith(".target_labels.model_name") and "type" not in block
        if key == "model_name" and isinstance(block[key], str) and not is_label:
            is_stock = str(block.get("type")).startswith("pretrained_transformer")
            own = str(bundle) if is_stock else run.name
            block[key] = own if bundle.is_dir() else without_fetching(block[key])
    if "model_name" in config["model"] and (bundle.is_dir() or config["model"]["type"] != "t5"):
        config["model"]["model_name"] = run.name


def without_local_paths(config: Mapping[str, Any]) -> Dict[str, Any]:
    """A copy in which only the last part is left of each absolute path."""
    config = copy.deepcopy(dict(config))
    for block, key, name in _entries(config):
        if isinstance(block[key], str) and _LOCAL_PATH.search(name):
            block[key] = _last_parts(block[key])
    return config


def _last_parts(path: str) -> str:
    with suppress(ValueError):
        if path.startswith(("{", "[")):  # Parts and lists of data may be JSON within a text.
            return json.dumps(without_local_paths({"path": json.loads(path)})["path"])
    return f"./{Path(path).name}" if os.path.isabs(path) else path


def as_block(value: Any) -> Dict[str, Any]:
    """A config may give a type's name in place of its block."""
    return value if isinstance(value, dict) else {"type": value}


def _entries(block: Any, prefix: str = "") -> Iterator[Tuple[Any, Any, str]]:
    """Each key at any depth, with the block or list that holds it, and its dotted name."""
    if isinstance(block, (dict, list)):
        for key in list(block) if isinstance(block, dict) else range(len(block)):
            yield block, key, f"{prefix}{key}"
            yield from _entries(block[key], f"{prefix}{key}.")
