"""The kinds of folder that hold a model. Each part is read, or downloaded, when it is needed."""

import abc
import logging
import os
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Collection, Dict, List, NamedTuple, Optional

from allennlp_t5heads.checkpoints import adapter, transformers_format
from allennlp_t5heads.checkpoints.adapter import BASE_KEY, Adapter
from allennlp_t5heads.checkpoints.archive import WEIGHTS_FILE
from allennlp_t5heads.checkpoints.bundle import (
    BASE_PREFIX,
    BUNDLE_FOLDER,
    MANIFEST,
    MANIFEST_NAME,
    REPLACED,
    read_base_task,
    read_manifest,
)
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.location import Location
from allennlp_t5heads.checkpoints.narrow import with_integers_joined
from allennlp_t5heads.checkpoints.weight_files import (
    as_weights,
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
from allennlp_t5heads.files import PathLike, leads_out, user_path
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.lazy import Entries, LazyWeights
from allennlp_t5heads.task import MAX_STEPS, Task
from allennlp_t5heads.tokenization.files import TOKENIZER_FILES
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"
EXPORTED_MODEL_KEYS = (
    "beam_search",
    "keep_sentinels",
    "metrics",
    "bleu_tokenizer",
    "rouge_stemming",
)
_NOT_PACKED = (BUNDLE_FOLDER, BASE_PREFIX, REPLACED)
RUN_WEIGHTS = (WEIGHTS_FILE, "best.th")  # in an archive, and in a run folder

# What the stock `t5` layers do, whatever the config of their base checkpoint says.
_STOCK_SETTINGS = {
    "scale_output": True,
    "attention_norm_epsilon": 1e-6,
    "relative_attention_max_distance": 128,
}


class Weights(NamedTuple):
    """The fields of a `Checkpoint` that come from its tensors."""

    geometry: Geometry
    weights: LazyWeights
    other_weights: Tensors
    adapter: Optional[Adapter] = None


class Source(abc.ABC):
    module_type = "t5heads"
    has_geometry = True  # false where only the tokenizer is of use
    precision = "float32"  # another if it is an archive that stores its matrices so
    stays_narrow = False  # true: they are read to be held as they are, so nothing is lost
    geometry: Geometry  # as far as it is known without reading the weights
    tokenizer: TextTokenizer
    generation: Dict[str, Any]
    task: Task

    def __init__(self, location: Location) -> None:
        self.location, self.name = location, location.name
        self.inputs: List[str] = [self.name, str(location.folder)]  # and those of its bases
        named = {"type": "t5heads", "model_name": self.name}
        self.config: Dict[str, Any] = {
            "dataset_reader": dict(named),
            "model": {**named, "module": {}, "beam_search": {}},  # `-o` reaches no absent block
            "data_loader": {"batch_size": 32},
        }

    @abc.abstractmethod
    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        """Its own weights, or those in the file `path`. They may contradict a config.json on the
        geometry keys in `overridden`."""

    def read(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = (), files: bool = True
    ) -> Checkpoint:
        """Its weights are read as they are asked for, also after the source has been closed."""
        config = self.task.stated_in(self.config)
        if self.precision != "float32":  # That key told how these weights were stored.
            config["model"] = {k: v for k, v in config["model"].items() if k != "precision"}
        return Checkpoint(
            self.name,
            self.module_type,
            tokenizer=self.tokenizer,
            config=config,
            generation=self.generation,
            task=self.task,
            files=self._files(path) if files else {},
            inputs=tuple(os.path.abspath(user_path(name)) for name in self.inputs),
            **self.read_weights(path, overridden)._asdict(),
        )

    def _files(self, weights: Optional[PathLike]) -> Dict[str, bytes]:
        return {}


class PublishedSource(Source):
    """A checkpoint in the layout of transformers."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        has_config = location.has("config.json")
        self.has_geometry = has_config and transformers_format.is_t5(self._config_json)
        self.task, self._is_export = Task(), location.has(MANIFEST_NAME)
        if self._is_export:
            manifest = read_manifest(location, MANIFEST_NAME, task=dict, model=dict)
            self._take_over(Task().updated(manifest["task"]), manifest["model"])

    def _take_over(self, task: Task, model: Dict[str, Any]) -> None:
        self.task, self.config = task, task.stated_in(self.config)
        self.config["model"].update(
            {key: model[key] for key in EXPORTED_MODEL_KEYS if key in model}
        )

    @cached_property
    def _config_json(self) -> Dict[str, Any]:
        return self.location.read_json("config.json")

    @property
    def _settings(self) -> Dict[str, Any]:
        return transformers_format.with_generation_ids(self._config_json, self.generation)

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
        if not self.location.has(GENERATION_FILE):
            return transformers_format.generation_in(self._config_json) if self.has_geometry else {}
        keys = self.location.read_json(GENERATION_FILE)
        is_linked = not self.location.owns(self.location.folder / GENERATION_FILE)
        if is_linked and not transformers_format.is_only_generation(keys):
            raise InputError(
                f"{self.name}: {GENERATION_FILE} links to some other file, or one that holds "
                "texts. Remove it, or if you trust it, put a copy there."
            )
        own_limit = (self.config["model"]["beam_search"] or {}).get("max_steps", MAX_STEPS)
        if self._is_export and keys.get("max_new_tokens") == own_limit:
            del keys["max_new_tokens"]  # It only tells transformers what our search does anyway.
        return keys

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        # A model that is no T5 is refused here, before its weights are downloaded.
        transformers_format.declared_geometry(self._settings, self.name)
        origin = str(path or self.name)
        tensors, beside = split_state(
            read_weight_file(Path(path)) if path else read_published_weights(self.location), origin
        )
        if beside:
            groups = ", ".join(sorted({".".join(name.split(".")[:2]) for name in beside})[:5])
            logger.warning("%s also holds tensors that are no part of the T5: %s.", origin, groups)
        tensors = without_aliases(tensors, tie=transformers_format.may_be_tied(self._settings))
        shown = transformers_format.geometry_of_weights(self._settings, tensors, overridden, origin)
        return Weights(shown, LazyWeights(as_weights(tensors, origin)), {})


class AdapterSource(PublishedSource):
    """A folder that peft wrote, and the model that the adapter goes on."""

    def __init__(self, location: Location, settings: Dict[str, Any], base: Source) -> None:
        super().__init__(location)
        self._adapter_settings, self._base = settings, base
        self.generation = self.generation or base.generation
        self.has_geometry, self.geometry = True, base.geometry
        if not self._is_export:
            self._take_over(base.task, base.config["model"])
        if not any(map(location.has, ("tokenizer.json", "spiece.model", "vocab.json"))):
            self.tokenizer = base.tokenizer

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        added = Adapter(self._adapter_settings, adapter.read_tensors(self.location))
        base = self._base.read_weights(path, overridden)
        geometry, merged = adapter.merge(base.geometry, base.weights.entries, added, self.name)
        return Weights(geometry, LazyWeights(merged), {}, added)


def trained_weights(run: Location) -> Path:
    for filename in filter(run.has, RUN_WEIGHTS):
        return run.folder / filename
    older = f" The run that it is to replace is in {Path(run.name, REPLACED)}."
    raise InputError(
        f"{run.name} has no weights: neither {WEIGHTS_FILE} nor best.th, which a run writes when "
        f"its first epoch ends.{older if (run.folder / REPLACED).is_dir() else ''}"
    )


class TrainedSource(Source):
    """A run folder or an archive."""

    _tensors_decide_tying = False

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        if location.has("config.json"):
            self.config = location.read_json("config.json")
        self.task = read_base_task(location).under_config(self.config)

    def read_weights(
        self, path: Optional[PathLike] = None, overridden: Collection[str] = ()
    ) -> Weights:
        file = Path(path or trained_weights(self.location))
        origin = self.name if file.name == WEIGHTS_FILE else str(file)
        tensors, others = split_state(read_weight_file(file), origin)
        return self._weights_from(tensors, dict(LazyWeights(others)), origin)

    def _weights_from(self, tensors: Entries, others: Tensors, origin: str) -> Weights:
        tie = self.geometry.tie_word_embeddings or self._tensors_decide_tying
        tensors = without_aliases(tensors, tie, self.geometry.share_embeddings)
        geometry = self.geometry.replace(**sharing_in(tensors)) if tie else self.geometry
        return Weights(geometry, LazyWeights(as_weights(tensors, origin)), others)

    def _files(self, weights: Optional[PathLike]) -> Dict[str, bytes]:
        """For a checkpoint that may be written again. To predict, weights may lie elsewhere."""
        folder, files = self.location.folder, {}
        names = [Path(weights).name] if weights else RUN_WEIGHTS
        self.location.refuse_links(*names)
        for pattern in ["vocabulary", *(self.config.get("include_in_archive") or [])]:
            if leads_out(pattern):
                logger.warning(
                    "Leaving out include_in_archive's %s: it is not in %s.", pattern, self.name
                )
                continue
            for path in chain(*([match, *match.rglob("*")] for match in folder.glob(pattern))):
                name = path.relative_to(folder).as_posix()
                if not self.location.owns(path):
                    logger.warning(
                        "Leaving out %s: it is a link that leads out of %s.", name, self.name
                    )
                elif path.is_file() and not name.startswith(_NOT_PACKED):
                    files[name] = path.read_bytes()
        return files


class BundledSource(TrainedSource):
    """What this plugin wrote. Only the checkpoints of a LoRA run need their base model."""

    def __init__(self, location: Location, open_base: Callable[[str], Source]) -> None:
        manifest = read_manifest(location, MANIFEST, module_type=str, geometry=dict)
        super().__init__(location)
        self.module_type = manifest["module_type"]
        self.geometry = Geometry.from_dict(manifest["geometry"])
        self.generation = manifest.get("generation", {})
        self.precision = manifest.get("precision") or "float32"
        self.lora, self._open_base = manifest.get("lora") or {}, lru_cache(None)(open_base)
        if self.lora:
            self.lora[BASE_KEY] = self._found(self.lora.get(BASE_KEY), "model_name")
            stored_path = self.lora.get("base", {}).get("weights_path")
            self._base_weights = self._found(stored_path, "weights_path")
            self.inputs += filter(None, [self.lora[BASE_KEY], self._base_weights])

    def _found(self, stored: Optional[str], key: str) -> Any:
        """A run that has moved away from its base may still name it in its config."""
        found, configured = stored and self.location.base_at(stored), self.config["model"].get(key)
        is_lost = found and found.startswith(".") and not os.path.exists(found)
        return configured if is_lost and os.path.exists(configured or "") else found

    @cached_property
    def tokenizer(self) -> TextTokenizer:  # type: ignore[override]
        return TextTokenizer.load(self.location.folder / BUNDLE_FOLDER)

    def _frozen_weights(self) -> Entries:
        base = self._open_base(adapter.base_name(self.lora))
        tensors = base.read_weights(self._base_weights).weights.entries
        adapter.require_same_base(tensors, self.lora, self.name)
        return tensors

    def _weights_from(self, tensors: Entries, others: Tensors, origin: str) -> Weights:
        if self.lora and any(".lora_" in name for name in tensors):
            added = Adapter(self.lora, adapter.as_saved(tensors, origin))
            geometry, merged = adapter.merge(self.geometry, self._frozen_weights(), added, origin)
            return Weights(geometry, LazyWeights(merged), others, added)
        if self.precision != "float32" and not self.stays_narrow:
            logger.warning(
                f"{origin} stores its weights in {self.precision}, so this works on rounded "
                "weights. The float32 ones are only in the model that it was made from."
            )
        if self.precision == "int8":
            tensors = with_integers_joined(tensors, origin)
        weights = super()._weights_from(tensors, others, origin)
        bundle = Location(self.name, self.location.folder / BUNDLE_FOLDER)
        if origin == self.name and bundle.has(adapter.ADAPTER_WEIGHTS):  # an archive's own weights
            return weights._replace(adapter=Adapter(self.lora, adapter.read_tensors(bundle)))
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
