"""The kinds of folder that hold a model. Each part is read, or downloaded, when it is needed."""

import abc
import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Collection, Dict, NamedTuple, Optional

from allennlp_t5heads.checkpoints import adapter, transformers_format
from allennlp_t5heads.checkpoints.adapter import Adapter
from allennlp_t5heads.checkpoints.archive import WEIGHTS_FILE
from allennlp_t5heads.checkpoints.bundle import BUNDLE_FOLDER, INHERITED_PREFIX, read_manifest
from allennlp_t5heads.checkpoints.checkpoint import READERS, Checkpoint
from allennlp_t5heads.checkpoints.location import Location
from allennlp_t5heads.checkpoints.weight_files import (
    finite_float32,
    read_published_weights,
    read_weight_file,
    stored_names,
)
from allennlp_t5heads.checkpoints.weight_names import (
    Tensors,
    sharing_in,
    split_state,
    without_aliases,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.tokenization.files import TOKENIZER_FILES
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"
# What the stock `t5` layers do, whatever the config of their base checkpoint says.
_STOCK_SETTINGS = {
    "scale_output": True,
    "attention_norm_epsilon": 1e-6,
    "relative_attention_max_distance": 128,
}


class Weights(NamedTuple):
    """The fields of a `Checkpoint` that come from its tensors."""

    geometry: Geometry
    weights: Tensors
    other_weights: Tensors
    adapter: Optional[Adapter] = None


class Source(abc.ABC):
    module_type = "t5heads"
    inherited_prefix = ""  # what a run took over from its base model
    has_geometry = True  # false where only the tokenizer is of use
    geometry: Geometry  # as far as it is known without reading the weights
    tokenizer: TextTokenizer
    generation: Dict[str, Any]

    def __init__(self, location: Location) -> None:
        self.location, self.name = location, location.name
        named = {"type": "t5heads", "model_name": self.name}
        self.config: Dict[str, Any] = {
            "dataset_reader": {**named, "source_prefix": ""},
            "model": {**named, "module": {}, "beam_search": {}},  # `-o` reaches no absent block
            "data_loader": {"batch_size": 32},
        }

    @abc.abstractmethod
    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        """Its own weights, or those in the file `path`. They may contradict a config.json on the
        geometry keys in `overridden`."""

    def read(self, path: Optional[PathLike] = None, overridden: Collection[str] = ()) -> Checkpoint:
        fields = self.read_weights(path, overridden)._asdict()
        fields.update(config=self.config, generation=self.generation, files=self._files())
        return Checkpoint(self.name, self.module_type, tokenizer=self.tokenizer, **fields)

    def _files(self) -> Dict[str, bytes]:
        return {}


class PublishedSource(Source):
    """A checkpoint in the layout of transformers."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        has_config = location.has("config.json")
        self.has_geometry = has_config and transformers_format.is_t5(self._settings)

    @cached_property
    def _settings(self) -> Dict[str, Any]:
        return self.location.read_json("config.json")

    @cached_property
    def geometry(self) -> Geometry:  # type: ignore[override]
        declared = transformers_format.declared_geometry(self._settings, self.name)
        names = stored_names(self.location)
        return transformers_format.refined_by_names(declared, self._settings, names)

    @cached_property
    def tokenizer(self) -> TextTokenizer:  # type: ignore[override]
        for filename in filter(self.location.has, TOKENIZER_FILES):
            self.location.fetch(filename)
        return TextTokenizer.load(self.location.folder)

    @cached_property
    def generation(self) -> Dict[str, Any]:  # type: ignore[override]
        has_file = self.location.has(GENERATION_FILE)
        return self.location.read_json(GENERATION_FILE) if has_file else {}

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        # A model that is no T5 is refused here, before its weights are downloaded.
        transformers_format.declared_geometry(self._settings, self.name)
        origin = str(path or self.name)
        state = read_weight_file(Path(path)) if path else read_published_weights(self.location)
        tensors, beside = split_state(state, origin)
        if beside:
            groups = ", ".join(sorted({".".join(name.split(".")[:2]) for name in beside})[:5])
            logger.warning("%s also holds tensors that are no part of the T5: %s.", origin, groups)
        tensors = without_aliases(tensors, tie=transformers_format.may_be_tied(self._settings))
        shown = transformers_format.geometry_of_weights(self._settings, tensors, overridden, origin)
        return Weights(shown, finite_float32(tensors, origin), {})


class AdapterSource(PublishedSource):
    """A folder that peft wrote, and the model that the adapter goes on."""

    def __init__(self, location: Location, settings: Dict[str, Any], base: Source) -> None:
        super().__init__(location)
        self._adapter_settings, self._base = settings, base
        self.has_geometry, self.geometry = True, base.geometry
        self.generation = self.generation or base.generation
        if not any(map(location.has, ("tokenizer.json", "spiece.model", "vocab.json"))):
            self.tokenizer = base.tokenizer

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        added = Adapter(self._adapter_settings, adapter.read_tensors(self.location))
        base = self._base.read_weights(path, overridden)
        return Weights(*adapter.merge(base.geometry, base.weights, added, self.name), {}, added)


class TrainedSource(Source):
    """A run folder or an unpacked archive."""

    _tensors_decide_tying = False

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        if location.has("config.json"):
            self.config = location.read_json("config.json")
        if location.has(INHERITED_PREFIX):
            self.inherited_prefix = json.loads(location.fetch(INHERITED_PREFIX).read_bytes())
            for reader in filter(None, map(self.config.get, READERS)):
                if "model_name" in reader and reader.get("source_prefix") is None:
                    reader["source_prefix"] = self.inherited_prefix

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        filename = next(filter(self.location.has, (WEIGHTS_FILE, "best.th")), None)
        if path is None and filename is None:
            raise InputError(
                f"{self.name} has no weights: neither {WEIGHTS_FILE} nor best.th, which a run "
                "writes when its first epoch ends."
            )
        file = Path(path or self.location.folder / str(filename))
        origin = self.name if file.name == WEIGHTS_FILE else str(file)
        return self._weights_from(*split_state(read_weight_file(file), origin), origin)

    def _weights_from(self, tensors: Tensors, others: Tensors, origin: str) -> Weights:
        tie = self.geometry.tie_word_embeddings or self._tensors_decide_tying
        tensors = without_aliases(tensors, tie, self.geometry.share_embeddings)
        geometry = self.geometry.replace(**sharing_in(tensors)) if tie else self.geometry
        return Weights(geometry, finite_float32(tensors, origin), others)

    def _files(self) -> Dict[str, bytes]:
        folder = self.location.folder
        patterns = ["vocabulary", *(self.config.get("include_in_archive") or [])]
        matches = [match for pattern in patterns for match in folder.glob(pattern)]
        paths = [path for match in matches for path in (match, *match.rglob("*")) if path.is_file()]
        names = {path.relative_to(folder).as_posix() for path in paths}
        kept = (name for name in names if not name.startswith(BUNDLE_FOLDER) and "../" not in name)
        return {name: (folder / name).read_bytes() for name in kept}


class BundledSource(TrainedSource):
    """What this plugin wrote. Only the checkpoints of a LoRA run need their base model."""

    def __init__(self, location: Location, open_base: Callable[[str], Source]) -> None:
        manifest = read_manifest(location)
        super().__init__(location)
        self.module_type = manifest["module_type"]
        self.geometry = Geometry.from_dict(manifest["geometry"])
        self.generation = manifest.get("generation", {})
        self._lora, self._open_base = manifest.get("lora") or {}, open_base

    @cached_property
    def tokenizer(self) -> TextTokenizer:  # type: ignore[override]
        return TextTokenizer.load(self.location.folder / BUNDLE_FOLDER)

    @cached_property
    def _frozen_weights(self) -> Tensors:
        base = self._lora["base"]
        tensors = self._open_base(base["name"]).read_weights(base["weights_path"]).weights
        adapter.require_same_base(tensors, self._lora, self.name)
        return tensors

    def _weights_from(self, tensors: Tensors, others: Tensors, origin: str) -> Weights:
        if self._lora and any(".lora_" in name for name in tensors):
            added = Adapter(self._lora, finite_float32(adapter.as_saved(tensors), origin))
            merged = adapter.merge(self.geometry, self._frozen_weights, added, origin)
            return Weights(*merged, others, added)
        weights = super()._weights_from(tensors, others, origin)
        bundle = Location(self.name, self.location.folder / BUNDLE_FOLDER)
        if origin == self.name and bundle.has(adapter.ADAPTER_WEIGHTS):  # an archive's own weights
            return weights._replace(adapter=Adapter(self._lora, adapter.read_tensors(bundle)))
        return weights


class ContinuedSource(TrainedSource):
    """A run that began with `from_archive`. That archive, `base`, says what the model is."""

    def __init__(self, location: Location, base: Source) -> None:
        super().__init__(location)
        self.module_type, self.geometry = base.module_type, base.geometry
        self.tokenizer, self.generation = base.tokenizer, base.generation
        self.config["model"] = base.config["model"]


class StockSource(TrainedSource):
    """What allennlp-models' `t5` trained from the checkpoint `base`."""

    _tensors_decide_tying = True  # It depended on the release of transformers.

    def __init__(self, location: Location, base: Source) -> None:
        super().__init__(location)
        self.geometry = base.geometry.replace(**_STOCK_SETTINGS)
        self.tokenizer, self.generation = base.tokenizer, {}
