"""From the keys of a config's `model` block to a module with its weights, and its tokenizer."""

import logging
import os
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Tuple

import torch
import torch.distributed as dist
from allennlp.common.util import is_distributed

from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.adapter import BASE_KEY, fingerprint, require_same_base
from allennlp_t5heads.checkpoints.bundle import MANIFEST, has_bundle, read_manifest, write_bundle
from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.loading import load_module
from allennlp_t5heads.checkpoints.location import Location, portable_name
from allennlp_t5heads.checkpoints.source import Source
from allennlp_t5heads.decoding.runners import library_for
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.t5_module import T5HeadsModule, find_module_class
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from allennlp_t5heads.training.adapters import Lora
from allennlp_t5heads.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def assemble(
    model_name: PathLike,
    module: Optional[Mapping[str, Any]] = None,
    load_weights: bool = True,
    weights_path: Optional[PathLike] = None,
    serialization_dir: Optional[PathLike] = None,
    saved_weights: Optional[PathLike] = None,
    lora: Optional[Lora] = None,
    precision: str = "float32",
    predicts_on: Optional[torch.device] = None,
    on_meta: bool = False,
) -> Tuple[T5HeadsModule, TextTokenizer]:
    """With `saved_weights`, `serialization_dir` is a trained model that is being loaded.

    Without them, it is a run that starts or recovers, and that gets a bundle. A trained model comes
    with its adapter merged, so it takes no `lora`. A model that only `predicts_on` a device is read
    straight to it, and holds its weights in `precision`. `on_meta` leaves them unread.
    """
    run = None if serialization_dir is None or saved_weights else Path(serialization_dir)
    if run is not None and lora is None:
        point = RunFolder(run).resume_point()  # With one, the base checkpoint is not needed.
        saved_weights = point and RunFolder(run).path(point)
    name, base_name = model_name, None
    if serialization_dir and saved_weights:
        name, base_name = serialization_dir, model_name
    from_scratch = not saved_weights and not load_weights
    if from_scratch and lora is not None:
        raise InputError("lora is set, but load_weights is false. Remove one of them.")
    changes = dict(module or {})
    with open_source(name, with_weights=not from_scratch, base_name=base_name) as source:
        held = _held_precision(source, precision, predicts_on, lora, run)
        source.stays_narrow = held == source.precision
        module_type = changes.get("type", source.module_type)
        t5, checkpoint = load_module(
            find_module_class(module_type),
            source,
            changes,
            not from_scratch,
            saved_weights or weights_path,
            held,
            "meta" if on_meta else predicts_on,
        )
        tokenizer = source.tokenizer
    _check_tokenizer(t5.geometry, tokenizer, source.name)
    if lora is not None:
        lora.attach(t5)
    if run is not None:
        t5.refuse_training_if_precomputed()
        record = lora and checkpoint and _lora_record(run, lora, checkpoint, source, weights_path)
        if _is_first_on_its_node() and not has_bundle(run):
            more = {"generation": t5.generation_config, "lora": record}
            write_bundle(run, module_type, t5.geometry, tokenizer, **more)
    return t5, tokenizer


def _held_precision(
    source: Source,
    precision: str,
    predicts_on: Optional[torch.device],
    lora: Optional[Lora],
    run: Optional[Path],
) -> str:
    """The form in which a module holds its matrices. Those that may yet train stay float32."""
    if lora is not None:
        return "bfloat16" if precision == "bfloat16" else "float32"
    if predicts_on is not None and source.precision not in (precision, "float32"):
        raise InputError(
            f"This archive stores its weights in {source.precision}, so it cannot predict in "
            f"{precision}. Leave the precision out, or use the model that it was made from."
        )
    is_stored = precision == source.precision
    if run is not None or not (is_stored or predicts_on):
        return "float32"
    if precision == "int8":  # Only the engine multiplies in it.
        is_native = is_stored or library_for(predicts_on) is not None
        return "int8" if is_native and source.geometry.has_t5_attention else "float32"
    return precision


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
    run: Path, lora: Lora, frozen: Checkpoint, base: Source, weights_path: Optional[PathLike]
) -> Dict[str, Any]:
    """What turns a checkpoint of the adapter alone back into a model."""
    if frozen.geometry.vocab_size != base.geometry.vocab_size:
        raise InputError(
            "With lora, the base model stays as it is, so module.vocab_size cannot grow. "
            "Run `allennlp t5heads add-tokens` first."
        )
    weights, name = frozen.weights, base.location.lasting_name
    if has_bundle(run):
        require_same_base(
            weights, read_manifest(Location(str(run), run), MANIFEST)["lora"], str(run)
        )
    path = weights_path and portable_name(os.path.abspath(weights_path), run)
    repository, _, revision = (name, "", "") if os.path.exists(name) else name.partition("@")
    return {
        **lora.settings,
        BASE_KEY: portable_name(repository, run),
        "revision": revision or None,
        "base": {"weights_path": path, "fingerprint": fingerprint(weights)},
    }


def _is_first_on_its_node() -> bool:
    """Each node has a run folder of its own, which its first process writes."""
    processes = int(os.environ.get("ALLENNLP_PROCS_PER_NODE", 1))
    return not is_distributed() or dist.get_rank() % processes == 0
