"""From a model's config keys to a module with its weights, and the tokenizer that goes with it."""

import dataclasses
import logging
import re
import zipfile
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Tuple, Type

from allennlp.common.util import is_global_primary
from allennlp.modules.transformer.t5 import T5

from allennlp_t5heads.checkpoints.bundle import expect_occupied_vocabulary, has_bundle, write_bundle
from allennlp_t5heads.checkpoints.overrides import (
    override,
    refuse_change,
    without_precomputation,
)
from allennlp_t5heads.checkpoints.source import Source, open_source, open_trained
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.t5_module import PretrainedLoader, T5HeadsModule
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)


def assemble(
    model_name: PathLike,
    module: Optional[Mapping[str, Any]] = None,
    load_weights: bool = True,
    weights_path: Optional[PathLike] = None,
    serialization_dir: Optional[PathLike] = None,
    saved_weights: Optional[PathLike] = None,
    **module_options: Any,
) -> Tuple[T5HeadsModule, TextTokenizer]:
    """Build what a config's `model` block describes.

    With `saved_weights`, `serialization_dir` is a trained model that is being loaded. Without,
    it is a run that starts or recovers, and gets a bundle. `module_options` are constructor
    arguments that are not geometry, such as `checkpoint_wrapper`.
    """
    folder = None if serialization_dir is None else Path(serialization_dir)
    is_training = folder is not None and saved_weights is None
    if folder is not None and is_training:
        saved_weights = _latest_checkpoint(folder)
    if folder is not None and saved_weights is not None:
        source = open_trained(str(folder), folder, base_name=str(model_name))
    else:
        source = open_source(model_name)

    changes = dict(module or {})
    module_type = changes.pop("type", source.module_type)
    module_class = find_module_class(module_type)
    from_scratch = saved_weights is None and not load_weights
    if from_scratch:
        if weights_path is not None:
            raise InputError("weights_path is set, but load_weights is false. Remove one of them.")
        tokenizer = TextTokenizer.load(source.tokenizer_folder)
        geometry = _fresh_geometry(source, module_type, tokenizer, changes)
        t5 = module_class.from_geometry(geometry, **module_options)
    else:
        refuse_change("type", module_type, source.module_type, source.name)
        stored = source.geometry
        tokenizer = TextTokenizer.load(source.tokenizer_folder)
        grown_size = _take_growth(changes, stored, tokenizer)
        t5 = _load(module_class, source, changes, saved_weights or weights_path, module_options)
        if grown_size is not None:
            _grow_vocabulary(t5, grown_size)
    _check_tokenizer(t5.geometry, tokenizer, source.name)

    if folder is not None and is_training:
        t5.refuse_training_if_precomputed()
        # A mapped file is aligned unlike fresh memory, which changes how products round, and so
        # a recovered run would drift. The first step would copy every page anyway.
        for weight in t5.parameters():
            weight.data = weight.data.clone()
        if is_global_primary() and not has_bundle(folder):
            write_bundle(folder, module_type, t5.geometry, tokenizer)
        expect_occupied_vocabulary(folder)
    return t5, tokenizer


def find_module_class(module_type: str) -> Type[T5HeadsModule]:
    classes = _module_classes()
    if not isinstance(module_type, str) or module_type not in classes:
        raise InputError(
            f"module.type is {module_type!r}, but must be one of {', '.join(classes)}. "
            "A class of your own needs --include-package."
        )
    return classes[module_type]


def module_type_of(module: T5HeadsModule) -> str:
    """The registered name of the module's class, or else of its nearest registered ancestor."""
    names = {cls: name for name, cls in _module_classes().items()}
    return next(names[cls] for cls in type(module).__mro__ if cls in names)


def _module_classes() -> Dict[str, Type[T5HeadsModule]]:
    classes = {name: T5.resolve_class_name(name)[0] for name in T5.list_available()}
    return {name: cls for name, cls in classes.items() if issubclass(cls, T5HeadsModule)}


def _latest_checkpoint(run: Path) -> Optional[Path]:
    """Weights that `--recover` can resume from, which make the base checkpoint unnecessary."""
    whole = [
        weights
        for weights in run.glob("model_state_*.th")
        if re.fullmatch(r"model_state_e\d+_b\d+", weights.stem)
        and weights.with_name(weights.name.replace("model", "training")).exists()
        and zipfile.is_zipfile(weights)  # not if a kill cut it off
    ]
    return max(whole, key=lambda weights: weights.stat().st_mtime_ns, default=None)


def _load(
    module_class: Type[T5HeadsModule],
    source: Source,
    changes: Mapping[str, Any],
    weights_path: Optional[PathLike],
    module_options: Mapping[str, Any],
) -> T5HeadsModule:
    source.geometry.replace(**changes)  # a misspelt key should not wait for a download
    tensors = source.read_weights(weights_path, overridden=changes)
    geometry = override(source.geometry, changes, source.name)
    module = module_class.from_geometry(geometry, initialize=False, **module_options)
    try:
        module.adopt_weights(tensors)
    except InputError as error:
        raise InputError(f"{weights_path or source.name}: {error.message}") from error
    return module


def _fresh_geometry(
    source: Source, module_type: str, tokenizer: TextTokenizer, changes: Mapping[str, Any]
) -> Geometry:
    if source.has_geometry and module_type == source.module_type:
        base = without_precomputation(source.geometry)
        base = base.replace(vocab_size=max(base.vocab_size, len(tokenizer)))
    else:
        base = Geometry.from_dict(find_module_class(module_type).defaults).replace(
            vocab_size=len(tokenizer),
            pad_token_id=tokenizer.pad_id,
            eos_token_id=tokenizer.eos_id,
            decoder_start_token_id=tokenizer.pad_id,
        )
    return base.replace(**changes)


def _take_growth(
    changes: Dict[str, Any], stored: Geometry, tokenizer: TextTokenizer
) -> Optional[int]:
    """Remove and return a `vocab_size` that makes room for tokens added to the tokenizer."""
    size = changes.get("vocab_size")
    if isinstance(size, int) and size >= len(tokenizer) > stored.vocab_size:
        return changes.pop("vocab_size")
    return None


def _grow_vocabulary(module: T5HeadsModule, size: int) -> None:
    """New tokens start as the mean of the old, so that they do not swamp the trained logits."""
    old_size = module.geometry.vocab_size
    module.resize_token_embeddings(size)
    for weight in (module.token_embeddings.weight.data, module.lm_head.weight.data):
        weight[old_size:] = weight[:old_size].mean(0)


def _check_tokenizer(geometry: Geometry, tokenizer: TextTokenizer, origin: str) -> None:
    if tokenizer.eos_id != geometry.eos_token_id:
        raise InputError(
            f"{origin} contradicts itself: the tokenizer ends a text with id {tokenizer.eos_id}, "
            f"but the model's eos_token_id is {geometry.eos_token_id}."
        )
    without_rows = range(geometry.vocab_size, len(tokenizer))
    problem = (
        f"The tokenizer of {origin} has {len(tokenizer)} tokens, but the model has embeddings for "
        f"only {geometry.vocab_size}."
    )
    if not tokenizer.sentinel_ids.issuperset(without_rows):
        raise InputError(
            f"{problem} If the tokens were added on purpose, train with module.vocab_size set to "
            f"{len(tokenizer)}, which gives them new rows; otherwise use the model's own tokenizer."
        )
    if without_rows:  # T5 tokenizers append sentinels by default, whether or not they are used
        logger.warning("%s The rest are <extra_id_N> tokens, which texts must not hold.", problem)


@PretrainedLoader.register("default")
class CheckpointLoader(PretrainedLoader):
    """What `from_pretrained_module` does. It needs no tokenizer."""

    def load(
        self,
        module_class: Type[T5HeadsModule],
        model_name: str,
        *,
        load_weights: bool = True,
        weights_path: Optional[PathLike] = None,
        **kwargs: Any,
    ) -> T5HeadsModule:
        source = open_source(model_name)
        fields = [field.name for field in dataclasses.fields(Geometry)]
        changes = {key: kwargs.pop(key) for key in fields if key in kwargs}
        if load_weights:
            return _load(module_class, source, changes, weights_path, kwargs)
        geometry = without_precomputation(source.geometry).replace(**changes)
        return module_class.from_geometry(geometry, **kwargs)
