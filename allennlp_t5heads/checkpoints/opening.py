"""Opening whatever a name stands for: a hub model, a folder, an archive or a run folder."""

import logging
import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Tuple, Union

from allennlp.common import Params
from allennlp.common.file_utils import cached_path
from allennlp.common.meta import META_NAME, Meta
from allennlp.common.params import parse_overrides, with_overrides
from allennlp.data import Vocabulary
from allennlp.models import Model, archival

from allennlp_t5heads.checkpoints import adapter, bundle, stored_config
from allennlp_t5heads.checkpoints import source as sources
from allennlp_t5heads.checkpoints.archive import WEIGHTS_FILE, unpacked, write_archive
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.location import HubLocation, Location, locate, without_fetching
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.checkpoints.weight_files import read_weight_file, weights_filename
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.task import Task
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

_RUN_WEIGHTS = (WEIGHTS_FILE, "best.th")
_MOST_BASES = 16


class OtherModelError(InputError):
    """The name stands for an AllenNLP model that is no T5."""


def read_checkpoint(name: PathLike) -> Checkpoint:
    with open_source(name) as source:
        return source.read()


def read_task(name: PathLike) -> Task:
    with open_source(name, with_weights=False) as source:
        return source.task


def inputs_of(name: PathLike) -> List[str]:
    """A model and the bases that it is read with, none of which an output may replace."""
    # Opening it will say what is wrong, and a model on the hub has no base on this machine.
    with suppress(InputError):
        if Path(name).expanduser().exists():
            with open_source(name, with_weights=False) as source:
                return source.inputs
    return [os.fspath(name)]


def open_model(
    name: PathLike,
    cuda_device: int = -1,
    overrides: Union[str, Dict[str, Any]] = "",
    weights_file: Optional[str] = None,
    any_model: bool = False,
) -> archival.Archive:
    """AllenNLP's `load_archive` for every kind of name, which treats the stored config as data."""
    given = overrides if isinstance(overrides, dict) else parse_overrides(overrides, {})
    with _located(name, with_weights=True) as location, ExitStack() as bases:
        model, config, is_t5 = _allennlp_model(location), None, True
        try:
            if model is None or model.get("type") != "t5":  # `-o` may say where its base is now
                config = _source_at(location, bases, with_weights=False).config
        except OtherModelError:
            if not any_model:
                raise
            is_t5 = False
        config = stored_config.checked(
            config or location.read_json("config.json"), location.name, is_t5
        )
        if is_t5 and model is not None:
            folder = location.folder / bundle.BUNDLE_FOLDER
            stored_config.point_readers_at(
                config, location.name, folder if folder.is_dir() else None
            )
            if folder.is_dir() and "model_name" in model:
                config["model"]["model_name"] = location.name
        try:
            with stored_config.only_registered_parts(location.name, given, is_t5):
                params = Params(with_overrides(config, given))
                return _build(params, model and location, cuda_device, weights_file)
        except InputError as error:  # The user has never seen the temporary folder.
            error.message = error.message.replace(str(location.folder), location.name)
            raise


def _build(config: Params, run: Any, cuda_device: int, weights: Optional[str]) -> archival.Archive:
    """`run` is the location of a trained model, and None for a published one."""
    if not isinstance(config.get("dataset_reader", None), Params):
        raise InputError(f"{run.name} is damaged: its config.json has no dataset_reader block.")
    readers = archival._load_dataset_readers(config.duplicate(), run and str(run.folder))
    if run is None:
        model = Model.from_params(
            config.duplicate()["model"], vocab=Vocabulary(), weights_path=weights
        )
        return archival.Archive(
            model.cuda(cuda_device) if cuda_device >= 0 else model, config, *readers, None
        )
    weights = weights or archival.get_weights_path(run.folder)
    loader = getattr(
        Model.by_name(_as_block(config.params["model"]).get("type", "")), "_load", Model._load
    )
    if loader.__module__ == Model.__module__:  # Before torch 2.6, it would unpickle anything.
        read_weight_file(Path(weights))
    model = Model.load(config.duplicate(), str(run.folder), weights, cuda_device)
    meta = Meta(str(run.read_json(META_NAME).get("version"))) if run.has(META_NAME) else None
    return archival.Archive(model, config, *readers, meta)


def tokenizer_and_task(
    model_name: Union[PathLike, Checkpoint], serialization_dir: Optional[PathLike]
) -> Tuple[TextTokenizer, Task]:
    """What a reader takes from its model. A new run keeps the task, to read alike ever after."""
    if isinstance(model_name, Checkpoint):
        return model_name.tokenizer, model_name.task
    run = serialization_dir and Location(str(serialization_dir), Path(serialization_dir))
    has_bundle = run and bundle.has_bundle(run.folder)
    with open_source(run.folder if run and has_bundle else model_name, False) as source:
        tokenizer, task = source.tokenizer, source.task
    if run and (has_bundle or any(map(run.has, (bundle.BASE_TASK, *_RUN_WEIGHTS)))):
        return tokenizer, bundle.read_base_task(run)
    if run:
        bundle.write_base_task(run.folder, task)
        if task != Task():
            logger.info("Where the config is silent, the task is that of %s: %s", model_name, task)
    return tokenizer, task


def tokenizer_and_prefix(
    model_name: Union[PathLike, Checkpoint],
    prefix: Optional[str],
    serialization_dir: Optional[PathLike],
) -> Tuple[TextTokenizer, str]:
    tokenizer, task = tokenizer_and_task(model_name, serialization_dir)
    return tokenizer, task.source_prefix if prefix is None else prefix


def archive_run(folder: PathLike, weights: str = "best.th") -> Path:
    """Write a run's model.tar.gz, which needs neither the run nor its base model."""
    with open_source(folder) as source:
        checkpoint = source.read(Path(folder, weights))
    write_archive(checkpoint.replace(inputs=()), Path(folder, "model.tar.gz"), force=True)
    return Path(folder, "model.tar.gz")


@contextmanager
def open_source(
    name: PathLike, with_weights: bool = True, base_name: Optional[PathLike] = None
) -> Iterator[Source]:
    """The model's files, for as long as the block lasts.

    Without `with_weights`, an archive's weights stay packed and cannot be read. `base_name`
    replaces the `model_name` in the config of a stock `t5`.
    """
    with _located(name, with_weights) as location, ExitStack() as bases:
        yield _source_at(location, bases, with_weights, base_name)


def _source_at(
    location: Location,
    bases: ExitStack,
    with_weights: bool,
    base_name: Optional[PathLike] = None,
    depth: int = 0,
) -> Source:
    name, model = location.name, _allennlp_model(location)
    inputs = [name, str(location.folder)]

    def open_base(reason: str, base: Any, with_weights: bool = False) -> Source:
        try:
            if Path(str(base)).resolve() == Path(name).resolve() or depth > _MOST_BASES:
                raise InputError(f"It names itself, so it has probably replaced {base}.")
            place = bases.enter_context(_located(without_fetching(str(base)), with_weights))
            found = _source_at(place, bases, with_weights, depth=depth + 1)
        except InputError as error:
            raise type(error)(f"{name} {reason}. {error.message}") from error
        inputs.extend(found.inputs)
        return found

    source: Source
    if bundle.has_bundle(location.folder) and (
        model is not None or not location.has("config.json")
    ):
        reason = "holds only an adapter, so unlike its model.tar.gz it needs its base model"
        source = sources.BundledSource(location, lambda base: open_base(reason, base, True))
    elif model is None and location.has(adapter.ADAPTER_CONFIG):
        settings = adapter.read_settings(location)
        settings[adapter.BASE_KEY] = location.base_at(settings.get(adapter.BASE_KEY) or "")
        base_name, own_weights = adapter.base_name(settings), weights_filename(location)
        reason = f"is an adapter, so it needs the model in its {adapter.BASE_KEY}"
        if (
            own_weights
            and base_name
            and (base_name == name or Path(base_name).resolve() == location.folder.resolve())
        ):
            base: Source = sources.PublishedSource(location)
        elif own_weights:  # They may have the adapter in them already, so peft does not use them.
            reason += (
                f' (make that "." if {own_weights} is the base, or delete '
                f"{adapter.ADAPTER_CONFIG} if the adapter is merged into it)"
            )
            base = open_base(reason, base_name, with_weights)
            logger.info("As in peft, the adapter goes on %s, not on %s.", base.name, own_weights)
        else:
            base = open_base(reason, base_name, with_weights)
        if os.path.exists(base.name):
            settings[adapter.BASE_KEY] = base.location.lasting_name
        source = sources.AdapterSource(location, settings, base)
    elif model is None:
        source = sources.PublishedSource(location)
    elif model.get("type") == "from_archive" and "archive_file" in model:
        reason = "began with from_archive, so it needs that archive"
        source = sources.ContinuedSource(location, open_base(reason, model["archive_file"]))
    elif model.get("type") == "t5" and "model_name" in model:
        reason = "was trained by the stock t5 model, so it needs its base checkpoint"
        source = sources.StockSource(location, open_base(reason, base_name or model["model_name"]))
    elif model.get("type") == "t5heads":
        raise InputError(
            f"{name} is incomplete: its hidden folder {bundle.BUNDLE_FOLDER} is missing."
        )
    else:
        raise OtherModelError(
            f"{name} is an AllenNLP model of type {model.get('type')!r}, not a T5."
        )
    inputs.extend(source.inputs)
    source.inputs = inputs  # the same list, since a LoRA run opens its base only when it is read
    return source


@contextmanager
def _located(name: PathLike, with_weights: bool) -> Iterator[Location]:
    name = os.fspath(name)
    path = Path(cached_path(name) if "://" in name else name).expanduser()
    if not path.is_file():
        yield locate(str(path) if "://" in name else name)
        return
    with unpacked(path, with_weights) as folder:
        location = Location(name, folder)
        if _allennlp_model(location) is None:
            raise InputError(
                f"{name} is not an AllenNLP archive: it has no config.json with a model. "
                "For a transformers checkpoint, unpack it and give the folder."
            )
        yield location


def _allennlp_model(location: Location) -> Optional[Dict[str, Any]]:
    """The `model` block of a run folder or an archive. A published checkpoint has none."""
    config = location.read_json("config.json") if location.has("config.json") else {}
    is_published = weights_filename(location) and Path(location.name).expanduser().is_dir()
    if isinstance(location, HubLocation) or "d_model" in config:
        return None
    if is_published and not any(map(location.has, _RUN_WEIGHTS)):
        return None
    return _as_block(config["model"]) if "model" in config else None


def _as_block(value: Any) -> Dict[str, Any]:
    return value if isinstance(value, dict) else {"type": str(value)}
