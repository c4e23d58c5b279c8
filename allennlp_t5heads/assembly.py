"""From the keys of a config's `model` block to a module with its weights, and its tokenizer."""

import logging
import os
import re
import zipfile
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Tuple

import torch.distributed as dist
from allennlp.common.util import is_distributed

from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.adapter import fingerprint, require_same_base
from allennlp_t5heads.checkpoints.bundle import has_bundle, read_manifest, write_bundle
from allennlp_t5heads.checkpoints.checkpoint import weights_of
from allennlp_t5heads.checkpoints.location import Location
from allennlp_t5heads.checkpoints.overrides import override, refuse_change, without_precomputation
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.checkpoints.vocabulary import with_vocab_size
from allennlp_t5heads.compat.serialization import release_file_pages
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.t5_module import T5HeadsModule, find_module_class
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from allennlp_t5heads.training.adapters import Lora

logger = logging.getLogger(__name__)


def assemble(
    model_name: PathLike,
    module: Optional[Mapping[str, Any]] = None,
    load_weights: bool = True,
    weights_path: Optional[PathLike] = None,
    serialization_dir: Optional[PathLike] = None,
    saved_weights: Optional[PathLike] = None,
    lora: Optional[Lora] = None,
) -> Tuple[T5HeadsModule, TextTokenizer]:
    """With `saved_weights`, `serialization_dir` is a trained model that is being loaded.

    Without them, it is a run that starts or recovers, and that gets a bundle. A trained model comes
    with its adapter merged, so it takes no `lora`.
    """
    run = None if serialization_dir is None or saved_weights else Path(serialization_dir)
    if run is not None and lora is None:
        saved_weights = _latest_checkpoint(run)
    name, base_name = model_name, None
    if serialization_dir and saved_weights:
        name, base_name = serialization_dir, model_name
    from_scratch = not saved_weights and not load_weights
    if from_scratch and weights_path is not None:
        raise InputError("weights_path is set, but load_weights is false. Remove one of them.")
    if from_scratch and lora is not None:
        raise InputError("lora is set, but load_weights is false. Remove one of them.")
    changes = dict(module or {})
    with open_source(name, with_weights=not from_scratch, base_name=base_name) as source:
        module_type = changes.pop("type", source.module_type)
        if from_scratch:
            t5 = _random_module(source, module_type, changes)
        else:
            t5 = _trained_module(source, module_type, changes, saved_weights or weights_path)
        tokenizer = source.tokenizer
    _check_tokenizer(t5.geometry, tokenizer, source.name)
    if run is not None:
        record = lora and _lora_record(run, lora, t5, source, weights_path)
        _begin_run(run, t5, module_type, tokenizer, record)
    if lora is not None:
        lora.attach(t5)
    return t5, tokenizer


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


def _random_module(source: Source, module_type: str, changes: Mapping[str, Any]) -> T5HeadsModule:
    module_class, tokenizer = find_module_class(module_type), source.tokenizer
    if source.has_geometry and module_type == source.module_type:
        base = without_precomputation(source.geometry)
        base = base.replace(vocab_size=max(base.vocab_size, len(tokenizer)))
    else:
        base = Geometry.from_dict(module_class.defaults).replace(
            vocab_size=len(tokenizer),
            pad_token_id=tokenizer.pad_id,
            eos_token_id=tokenizer.eos_id,
            decoder_start_token_id=tokenizer.pad_id,
        )
    return module_class.from_geometry(base.replace(**changes))


def _trained_module(
    source: Source, module_type: str, changes: Dict[str, Any], weights_path: Optional[PathLike]
) -> T5HeadsModule:
    module_class = find_module_class(module_type)
    refuse_change("type", module_type, source.module_type, source.name)
    size = source.geometry.replace(**changes).vocab_size  # finds a misspelt key before a download
    tokens, rows = len(source.tokenizer), source.geometry.vocab_size
    fits_tokenizer = size != rows and (size == tokens or size > tokens > rows)
    if fits_tokenizer:
        del changes["vocab_size"]
    checkpoint = source.read(weights_path, overridden=changes)
    if fits_tokenizer:
        checkpoint = with_vocab_size(checkpoint, size)
    geometry = override(checkpoint.geometry, changes, source.name)
    t5 = checkpoint.replace(geometry=geometry).build(module_class)
    t5.generation_config = dict(checkpoint.generation)
    return t5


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


def _lora_record(
    run: Path, lora: Lora, t5: T5HeadsModule, base: Source, weights_path: Optional[PathLike]
) -> Dict[str, Any]:
    """What turns a checkpoint of the adapter alone back into a model."""
    if t5.geometry.vocab_size != base.geometry.vocab_size:
        raise InputError(
            "With lora, the base model stays as it is, so module.vocab_size cannot grow. "
            "Run `allennlp t5heads add-tokens` first."
        )
    weights, name = weights_of(t5), base.location.lasting_name
    if has_bundle(run):
        require_same_base(weights, read_manifest(Location(str(run), run))["lora"], str(run))
    path = weights_path and os.path.abspath(weights_path)
    repository, _, revision = (name, "", "") if os.path.exists(name) else name.partition("@")
    return {
        **lora.settings,
        "base_model_name_or_path": repository,
        "revision": revision or None,
        "base": {"name": name, "weights_path": path, "fingerprint": fingerprint(weights)},
    }


def _is_first_on_its_node() -> bool:
    """Each node has a run folder of its own, which its first process writes."""
    processes = int(os.environ.get("ALLENNLP_PROCS_PER_NODE", 1))
    return not is_distributed() or dist.get_rank() % processes == 0


def _begin_run(
    run: Path,
    t5: T5HeadsModule,
    module_type: str,
    tokenizer: TextTokenizer,
    lora: Optional[Dict[str, Any]],
) -> None:
    t5.refuse_training_if_precomputed()
    # A mapped file is aligned unlike fresh memory, which changes how products round, and so a
    # recovered run would drift.
    for weight in t5.parameters():
        mapped, weight.data = weight.data, weight.data.clone()
        release_file_pages(mapped)
    if _is_first_on_its_node() and not has_bundle(run):
        write_bundle(
            run, module_type, t5.geometry, tokenizer, generation=t5.generation_config, lora=lora
        )

    # AllenNLP is about to warn that vocabulary/ is not empty, though only the bundle is in it.
    def drop_once(record: logging.LogRecord) -> bool:
        is_expected = "is not empty" in str(record.msg) and run.name in record.getMessage()
        if is_expected:
            vocabulary_logger.removeFilter(drop_once)
        return not is_expected

    vocabulary_logger = logging.getLogger("allennlp.data.vocabulary")
    vocabulary_logger.addFilter(drop_once)
