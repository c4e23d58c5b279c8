"""Opening whatever a name stands for: a hub model, a folder, an archive or a run folder."""

import copy
import inspect
import logging
import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple, Union

from allennlp.common import Params
from allennlp.common.file_utils import cached_path
from allennlp.common.meta import META_NAME, Meta
from allennlp.common.params import parse_overrides, with_overrides
from allennlp.common.util import int_to_device
from allennlp.data import DatasetReader, Vocabulary
from allennlp.models import Model
from allennlp.models.archival import Archive

from allennlp_t5heads.checkpoints import adapter, bundle, stored_config
from allennlp_t5heads.checkpoints import source as sources
from allennlp_t5heads.checkpoints.adapter import ADAPTER_CONFIG, BASE_KEY
from allennlp_t5heads.checkpoints.archive import (
    unpack_weights,
    unpacked,
    write_archive,
)
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.location import HubLocation, Location, locate, without_fetching
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.checkpoints.weight_files import require_only_tensors, weights_filename
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.task import Task
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

_MOST_BASES = 16


class OtherModelError(InputError):
    """The name stands for an AllenNLP model that is no T5."""


def read_checkpoint(name: PathLike, lazy: bool = False) -> Checkpoint:
    """With `lazy`, each weight is read from its file whenever it is asked for."""
    with open_source(name) as source:
        return source.read() if lazy else source.read().in_memory()


def read_task(name: PathLike) -> Task:
    with open_source(name, with_weights=False) as source:
        return source.task


def open_model(
    name: PathLike,
    cuda_device: int = -1,
    overrides: Union[str, Dict[str, Any]] = "",
    weights_file: Optional[str] = None,
    any_model: bool = False,
    may_train: bool = False,
) -> Archive:
    """AllenNLP's `load_archive` for every kind of name, which treats the stored config as data."""
    given = overrides if isinstance(overrides, dict) else parse_overrides(overrides, {})
    device = None if may_train else int_to_device(cuda_device)
    with _located(name, with_weights=True) as location, ExitStack() as bases:
        block, is_t5 = _allennlp_model(location), True
        try:
            base_name = given.get("model.model_name")
            config = _source_at(location, bases, False, base_name).config
        except OtherModelError:
            if not any_model:
                raise
            config, is_t5 = location.read_json("config.json"), False
        stored_config.check_keys(config, location.name, given, is_t5)
        if is_t5 and block is not None:
            stored_config.point_at(location, config)
        try:
            with stored_config.only_registered_parts(location.name, given, is_t5):
                params = Params(with_overrides(config, given))
                readers = _readers(params, None if block is None else str(location.folder))
                if block is None:
                    keys = params.duplicate()["model"]
                    model = Model.from_params(
                        keys, vocab=Vocabulary(), weights_path=weights_file, predicts_on=device
                    )
                else:
                    model = _trained_model(params, location, weights_file, device)
        except InputError as error:  # The user has never seen the temporary folder.
            error.message = error.message.replace(str(location.folder), location.name)
            raise
        has_meta = location.has(META_NAME)
        meta = Meta(location.read_json(META_NAME).get("version")) if has_meta else None
    model = model.cuda(cuda_device) if cuda_device >= 0 else model
    return Archive(model, params, *readers, meta)


def _readers(config: Params, folder: Optional[str]) -> Tuple[DatasetReader, DatasetReader]:
    """The second scores all that it is given, whatever `max_instances` the model trained with."""
    training = config.get("dataset_reader", Params({}))
    reader, scoring = (
        DatasetReader.from_params(copy.deepcopy(keys), serialization_dir=folder)
        for keys in (training, config.get("validation_dataset_reader", None) or training)
    )
    if hasattr(scoring, "for_evaluation"):
        scoring = scoring.with_parts_of(config.params.get("train_data_path"))
        scoring = scoring.limited_to(None).for_evaluation()
    return reader, scoring


def _trained_model(
    config: Params, run: Location, weights_file: Optional[str], device: Any
) -> Model:
    weights = weights_file or str(sources.trained_weights(run))
    model_class = Model.by_name(str(stored_config.as_block(config.params["model"]).get("type")))
    load: Any = getattr(model_class, "_load", Model._load)
    if "predicts_on" in inspect.signature(load).parameters:
        return load(config.duplicate(), run.folder, weights, predicts_on=device)
    unpack_weights(Path(weights))
    if load.__module__ == Model.__module__:
        require_only_tensors(Path(weights))
    return Model.load(config.duplicate(), str(run.folder), weights)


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
    if run and (has_bundle or any(map(run.has, (bundle.BASE_TASK, *sources.RUN_WEIGHTS)))):
        return tokenizer, bundle.read_base_task(run)
    if run:
        bundle.write_base_task(run.folder, task)
        if task != Task():
            logger.info("Where the config is silent, the run keeps the task of %s.", model_name)
    return tokenizer, task


def archive_run(folder: PathLike) -> Path:
    """Write a run's model.tar.gz, which needs neither the run nor its base model."""
    with open_source(folder) as source:
        checkpoint = source.read(Path(folder, "best.th"))
    write_archive(checkpoint.replace(inputs=()), Path(folder, "model.tar.gz"), force=True)
    return Path(folder, "model.tar.gz")


@contextmanager
def open_source(
    name: PathLike, with_weights: bool = True, base_name: Optional[PathLike] = None
) -> Iterator[Source]:
    """The model's files, for as long as the block lasts.

    Without `with_weights`, an archive's weights cannot be read. `base_name`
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
    inputs: List[str] = []  # those of its bases
    is_bundled = bundle.has_bundle(location.folder) and (model or not location.has("config.json"))
    if is_bundled or model is not None:
        # They would be packed, and AllenNLP would empty what stands in place of its lock.
        location.refuse_links("config.json", "vocabulary", "vocabulary/**/*")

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
    if is_bundled:
        reason = "holds only an adapter, so unlike its model.tar.gz it needs its base model"
        source = sources.BundledSource(location, lambda base: open_base(reason, base, True))
        if os.path.exists(base := adapter.base_name(source.lora)):
            with suppress(InputError):  # only to learn the base's own inputs
                open_base(reason, base)
    elif model is None and location.has(ADAPTER_CONFIG):
        source = _adapter_source(
            location, lambda reason, base: open_base(reason, base, with_weights)
        )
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
    source.inputs += inputs
    return source


def _adapter_source(location: Location, open_base: Callable[[str, str], Source]) -> Source:
    """Weights beside an adapter may have it in them already, so as in peft they are no base."""
    settings, own_weights = adapter.read_settings(location), weights_filename(location)
    settings[BASE_KEY] = name = location.base_at(settings.get(BASE_KEY) or "")
    reason = f"is an adapter, so it needs the model in its {BASE_KEY}"
    if own_weights:
        reason += f' (make that "." if {own_weights} is the base, or delete {ADAPTER_CONFIG} if '
        reason += "the adapter is merged into it)"
    if own_weights and name in (location.name, str(location.folder.resolve())):
        base: Source = sources.PublishedSource(location)
    else:
        base = open_base(reason, adapter.base_name(settings))
        if own_weights:
            logger.info("As in peft, the adapter goes on %s, not on %s.", name, own_weights)
    if os.path.exists(name):
        settings[BASE_KEY] = os.path.abspath(name)
    return sources.AdapterSource(location, settings, base)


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
    if is_published and not any(map(location.has, sources.RUN_WEIGHTS)):
        return None
    return stored_config.as_block(config["model"]) if "model" in config else None
