"""Opening whatever a name stands for: a hub model, a folder, an archive or a run folder."""

import json
import logging
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator, Optional, Tuple, Union

from allennlp.common import Params
from allennlp.common.file_utils import cached_path
from allennlp.common.params import parse_overrides, with_overrides
from allennlp.data import DatasetReader, Vocabulary
from allennlp.models import Model
from allennlp.models.archival import Archive, load_archive

from allennlp_t5heads.checkpoints import source as sources
from allennlp_t5heads.checkpoints.adapter import ADAPTER_CONFIG, read_settings
from allennlp_t5heads.checkpoints.archive import unpacked, write_archive
from allennlp_t5heads.checkpoints.bundle import BUNDLE_FOLDER, INHERITED_PREFIX, has_bundle
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint, prefix_in
from allennlp_t5heads.checkpoints.location import Location, locate
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.checkpoints.weight_files import weights_filename
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_file
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)


def read_checkpoint(name: PathLike) -> Checkpoint:
    with open_source(name) as source:
        return source.read()


def open_model(
    name: PathLike,
    cuda_device: int = -1,
    overrides: Union[str, Dict[str, Any]] = "",
    weights_file: Optional[str] = None,
) -> Archive:
    """AllenNLP's `load_archive` for every kind of name, with an archive checked as it unpacks."""
    with _located(name, with_weights=True) as location:
        if _allennlp_model(location) is not None:
            try:
                return load_archive(location.folder, cuda_device, overrides, weights_file)
            except InputError as error:  # The user has never seen the temporary folder.
                error.message = error.message.replace(str(location.folder), location.name)
                raise
    with open_source(name) as source:
        changes = overrides if isinstance(overrides, dict) else parse_overrides(overrides, {})
        config = Params(with_overrides(source.config, changes))
    keys = config.duplicate()
    reader = DatasetReader.from_params(keys["dataset_reader"])
    model = Model.from_params(keys["model"], vocab=Vocabulary.empty(), weights_path=weights_file)
    model = model.cuda(cuda_device) if cuda_device >= 0 else model
    return Archive(model, config, reader, reader, None)


def tokenizer_and_prefix(
    model_name: Union[PathLike, Checkpoint],
    prefix: Optional[str],
    serialization_dir: Optional[PathLike],
) -> Tuple[TextTokenizer, str]:
    """What a reader takes from its model. Without a `prefix`, it inherits the model's."""
    if isinstance(model_name, Checkpoint):
        return model_name.tokenizer, model_name.prefix if prefix is None else prefix
    if serialization_dir is not None and has_bundle(serialization_dir):  # loading or recovering
        with open_source(serialization_dir) as run:
            return run.tokenizer, run.inherited_prefix if prefix is None else prefix
    with open_source(model_name, with_weights=False) as source:
        tokenizer, inherited = source.tokenizer, prefix_in(source.config)
    if prefix is None and inherited:
        logger.info("Using the source_prefix of %s: %r", model_name, inherited)
        if serialization_dir is not None:
            with new_file(Path(serialization_dir, INHERITED_PREFIX), force=True) as path:
                path.write_text(json.dumps(inherited), encoding="utf-8")
    return tokenizer, inherited if prefix is None else prefix


def archive_run(folder: PathLike, weights: str = "best.th") -> Path:
    """Write a run's model.tar.gz, which needs neither the run nor its base model."""
    with open_source(folder) as source:
        checkpoint = source.read(Path(folder, weights))
    write_archive(checkpoint, Path(folder, "model.tar.gz"), force=True)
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

        def open_base(reason: str, base: PathLike, with_weights: bool = False) -> Source:
            try:
                if Path(base).resolve() == Path(name).resolve():
                    raise InputError(f"It names itself, so it has probably replaced {base}.")
                return bases.enter_context(open_source(base, with_weights))
            except InputError as error:
                raise InputError(f"{location.name} {reason}. {error.message}") from error

        model = _allennlp_model(location)
        if has_bundle(location.folder):
            reason = "holds only an adapter, so unlike its model.tar.gz it needs its base model"
            yield sources.BundledSource(location, lambda base: open_base(reason, base, True))
        elif model is None and location.has(ADAPTER_CONFIG):
            settings = read_settings(location)
            if weights_filename(location):
                base: Source = sources.PublishedSource(location)
            else:
                keys = settings.get("base_model_name_or_path"), settings.get("revision")
                reason = "is an adapter, so it needs the model in its base_model_name_or_path"
                base = open_base(reason, "@".join(filter(None, keys)), with_weights)
            yield sources.AdapterSource(location, settings, base)
        elif model is None:
            yield sources.PublishedSource(location)
        elif model.get("type") == "from_archive" and "archive_file" in model:
            reason = "began with from_archive, so it needs that archive"
            yield sources.ContinuedSource(location, open_base(reason, model["archive_file"]))
        elif model.get("type") == "t5" and "model_name" in model:
            reason = "was trained by the stock t5 model, so it needs its base checkpoint"
            yield sources.StockSource(location, open_base(reason, base_name or model["model_name"]))
        elif model.get("type") == "t5heads":
            raise InputError(f"{name} is incomplete: its hidden folder {BUNDLE_FOLDER} is missing.")
        else:
            raise InputError(
                f"{name} is an AllenNLP model of type {model.get('type')!r}, not a T5."
            )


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
    """The `model` block of an AllenNLP config.json; None where there is no such config."""
    config = location.read_json("config.json") if location.has("config.json") else {}
    model = None if "d_model" in config else config.get("model")
    return model if model is None or isinstance(model, dict) else {"type": model}
