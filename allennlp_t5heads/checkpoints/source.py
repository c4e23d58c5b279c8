"""One view of whatever `model_name` names: a hub model, a folder, an archive or a run folder."""

import abc
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Collection, Dict, Optional

from allennlp_t5heads.checkpoints import transformers_format as published
from allennlp_t5heads.checkpoints.bundle import BUNDLE_FOLDER, has_bundle, read_bundle
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint, prefix_in
from allennlp_t5heads.checkpoints.location import Location, locate_on_hub, read_json_object
from allennlp_t5heads.checkpoints.prefix import with_inherited_prefix
from allennlp_t5heads.checkpoints.unpacking import WEIGHTS_FILE, unpack_archive
from allennlp_t5heads.checkpoints.weight_files import (
    Tensors,
    as_float32,
    read_published_weights,
    read_weight_file,
    stored_names,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.tokenization.files import TOKENIZER_FILES
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

_MODULE_PREFIX = "t5."  # the Model's attribute
_STOCK_NORM_EPSILON = 1e-6
_STOCK_MAX_DISTANCE = 128


class Source(abc.ABC):
    """A model's files. Each is read, or downloaded, when it is first needed."""

    name: str
    folder: Path
    module_type = "t5heads"
    config: Optional[Dict[str, Any]] = None  # AllenNLP's, if this is an archive or a run folder
    has_geometry = True  # false where only the tokenizer is of use

    @cached_property
    def geometry(self) -> Geometry:
        """Known without reading weights; `read_weights` corrects it where only they can tell."""
        return self._read_geometry()

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer.load(self.tokenizer_folder)

    @property
    def prefix(self) -> str:
        return prefix_in(self.config or {})

    def read(self) -> Checkpoint:
        config = self.config or {
            "dataset_reader": {"type": "t5heads", "model_name": self.name, "source_prefix": ""},
            "model": {"type": "t5heads", "model_name": self.name, "module": {}, "beam_search": {}},
            "data_loader": {"batch_size": 32},
        }
        weights = self.read_weights()
        return Checkpoint(
            self.name, self.module_type, self.geometry, self.tokenizer, weights, config, {}
        )

    @property
    @abc.abstractmethod
    def tokenizer_folder(self) -> Path: ...

    @abc.abstractmethod
    def _read_geometry(self) -> Geometry: ...

    @abc.abstractmethod
    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Tensors:
        """Float32 tensors under the module's names, each once: aliases are left out.

        `path` is a file to read instead of the source's own. For the geometry keys in
        `overridden`, the caller does not trust config.json, so the weights may disagree with it.
        """


class PublishedSource(Source):
    """A checkpoint in the layout of transformers."""

    def __init__(self, name: str, location: Location) -> None:
        self.name = name
        self.location = location
        self.folder = location.folder
        self.has_geometry = location.has("config.json") and published.is_t5(self._settings)

    @property
    def tokenizer_folder(self) -> Path:
        for filename in filter(self.location.has, TOKENIZER_FILES):
            self.location.fetch(filename)
        return self.folder

    @cached_property
    def _settings(self) -> Dict[str, Any]:
        return read_json_object(self.location.fetch("config.json"))

    def _read_geometry(self) -> Geometry:
        geometry = published.declared_geometry(self._settings, self.name)
        names = [published.our_name(name) for name in stored_names(self.location) or ()]
        return published.refine_by_names(geometry, self._settings, names)

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Tensors:
        geometry = published.declared_geometry(self._settings, self.name)
        origin = str(path or self.name)
        tensors = read_weight_file(Path(path)) if path else read_published_weights(self.location)
        may_be_tied = published.may_be_tied(self._settings)
        tensors = published.rename_and_tie(_module_tensors(tensors), may_be_tied, origin)
        if not any(name.startswith("decoder.") for name in tensors):
            raise InputError(f"{origin} holds no T5 decoder: a whole encoder-decoder is needed.")
        tied = published.OUTPUT_MATRIX not in tensors
        if tied and not may_be_tied:
            raise InputError(
                f"{origin} is incomplete: its config.json says that the output matrix is not tied "
                "to the embeddings (tie_word_embeddings), but lm_head.weight is missing."
            )
        geometry = published.refine_by_names(geometry, self._settings, tensors)
        measured = published.measured_keys(tensors)
        contradictions = [
            published.describe_contradiction(key, getattr(geometry, key), value)
            for key, value in measured.items()
            if key not in overridden and getattr(geometry, key) != value
        ]
        if contradictions:
            raise InputError(f"{origin} contradicts itself: {'; '.join(contradictions)}.")
        self.geometry = geometry.replace(tie_word_embeddings=tied, **measured)
        return as_float32(tensors, origin)


class TrainedSource(Source):
    """An unpacked archive or a run folder, with our bundle."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        if (folder / "config.json").is_file():
            self.config = with_inherited_prefix(read_json_object(folder / "config.json"), folder)
        if has_bundle(folder):  # at once, so that a newer format is refused before anything else
            self.module_type, self.geometry = read_bundle(folder, name)

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder / BUNDLE_FOLDER

    def _read_geometry(self) -> Geometry:
        return read_bundle(self.folder, self.name)[1]

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Tensors:
        tied = self.geometry.tie_word_embeddings
        tensors = self._read(path, tied)
        if tied and published.OUTPUT_MATRIX in tensors:
            raise InputError(f"{self.name} is tied, but its weights hold a separate output matrix.")
        return tensors

    def _read(self, path: Optional[PathLike], may_be_tied: bool) -> Tensors:
        file = Path(path) if path else self._weights_file()
        # A run that is still going rewrites its files, but nothing rewrites an unpacked archive.
        tensors = _module_tensors(read_weight_file(file, mmap=file.name == WEIGHTS_FILE))
        return as_float32(published.rename_and_tie(tensors, may_be_tied, self.name), self.name)

    def _weights_file(self) -> Path:
        for filename in (WEIGHTS_FILE, "best.th"):
            if (self.folder / filename).is_file():
                return self.folder / filename
        raise InputError(
            f"{self.name} has no weights: neither {WEIGHTS_FILE} nor best.th, which a run writes "
            "when its first epoch ends."
        )


class StockSource(TrainedSource):
    """What allennlp-models' `t5` trained. It has no bundle, and leans on its base checkpoint."""

    def __init__(self, name: str, folder: Path, base_name: str) -> None:
        super().__init__(name, folder)
        try:
            self._base = PublishedSource(base_name, _locate(base_name))
        except InputError as error:
            raise InputError(
                f"{name} was trained by the stock t5 model, so it needs the config and tokenizer "
                f"of its base checkpoint. {error.message}"
            ) from error

    @property
    def tokenizer_folder(self) -> Path:
        return self._base.tokenizer_folder

    def _read_geometry(self) -> Geometry:
        # These weights were learned under the stock layers, which ignore three settings.
        return self._base.geometry.replace(
            scale_output=True,
            attention_norm_epsilon=_STOCK_NORM_EPSILON,
            relative_attention_max_distance=_STOCK_MAX_DISTANCE,
        )

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Tensors:
        # Whether the stock model tied its matrices depended on the release of transformers.
        tensors = self._read(path, may_be_tied=True)
        tied = published.OUTPUT_MATRIX not in tensors
        self.geometry = self.geometry.replace(tie_word_embeddings=tied)
        return tensors


def read_checkpoint(name: PathLike) -> Checkpoint:
    return open_source(name).read()


def open_source(
    name: PathLike, serialization_dir: Optional[PathLike] = None, with_weights: bool = True
) -> Source:
    """Open `name`, unless `serialization_dir` holds a bundle: then `name` is never looked up.

    Without `with_weights`, an archive's weights are not unpacked and cannot be read.
    """
    if serialization_dir is not None and has_bundle(serialization_dir):
        return TrainedSource(str(serialization_dir), Path(serialization_dir))
    name = os.fspath(name)
    path = Path(name).expanduser()
    if path.is_file():
        return open_trained(name, unpack_archive(path, with_weights))
    location = _locate(name)
    config = read_json_object(location.fetch("config.json")) if location.has("config.json") else {}
    if isinstance(config.get("model"), dict) and "d_model" not in config:
        return open_trained(name, location.folder)
    return PublishedSource(name, location)


def open_trained(name: str, folder: Path, base_name: Optional[str] = None) -> Source:
    """A run folder or unpacked archive. `base_name` replaces a stock model's `model_name`."""
    if has_bundle(folder):
        return TrainedSource(name, folder)
    config = read_json_object(Location(name, folder).fetch("config.json"))
    model = config.get("model")
    if not isinstance(model, dict):
        raise InputError(
            f"{name} is not an AllenNLP archive: its config.json has no model. "
            "For a transformers checkpoint, unpack it and give the folder."
        )
    if model.get("type") == "t5" and "model_name" in model:
        return StockSource(name, folder, base_name or model["model_name"])
    if model.get("type") == "t5heads":
        raise InputError(f"{name} is incomplete: its hidden folder {BUNDLE_FOLDER} is missing.")
    raise InputError(f"{name} holds an AllenNLP model of type {model.get('type')!r}, not a T5.")


def _locate(name: str) -> Location:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return Location(name, path)
    is_path = name.startswith((".", "~")) or path.is_absolute() or name.endswith((".gz", ".tgz"))
    if is_path or not name or name.partition("@")[0].count("/") > 1:
        raise InputError(
            f"{name!r} does not exist. A model is a folder, an archive, or a hub name such as "
            "google/mt5-small."
        )
    return locate_on_hub(name)


def _module_tensors(tensors: Tensors) -> Tensors:
    """The module's share of a Model's state dict; any other state dict is returned whole."""
    inside = {name: tensor for name, tensor in tensors.items() if name.startswith(_MODULE_PREFIX)}
    return {name[len(_MODULE_PREFIX) :]: tensor for name, tensor in inside.items()} or tensors
