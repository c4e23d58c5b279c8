"""From the keys of a config's `model` block to a module with its weights, and its tokenizer."""

import logging
import os
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Tuple

import torch.distributed as dist
from allennlp.common.util import is_distributed

from allennlp_t5heads.checkpoints import open_source
from allennlp_t5heads.checkpoints.adapter import BASE_KEY, fingerprint, require_same_base
from allennlp_t5heads.checkpoints.bundle import MANIFEST, has_bundle, read_manifest, write_bundle
from allennlp_t5heads.checkpoints.checkpoint import weights_of
from allennlp_t5heads.checkpoints.loading import load_module
from allennlp_t5heads.checkpoints.location import Location, portable_name
from allennlp_t5heads.checkpoints.source import Source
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
) -> Tuple[T5HeadsModule, TextTokenizer]:
    """With `saved_weights`, `serialization_dir` is a trained model that is being loaded.

    Without them, it is a run that starts or recovers, and that gets a bundle. A trained model comes
    with its adapter merged, so it takes no `lora`.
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
        source.to_predict = run is None and lora is None
        module_type = changes.get("type", source.module_type)
        weights = saved_weights or weights_path
        t5 = load_module(find_module_class(module_type), source, changes, not from_scratch, weights)
        tokenizer = source.tokenizer
    _check_tokenizer(t5.geometry, tokenizer, source.name)
    if run is not None:
        record = lora and _lora_record(run, lora, t5, source, weights_path)
        t5.refuse_training_if_precomputed()
        if _is_first_on_its_node() and not has_bundle(run):
            more = {"generation": t5.generation_config, "lora": record}
            write_bundle(run, module_type, t5.geometry, tokenizer, **more)
    if lora is not None:
        lora.attach(t5)
    return t5, tokenizer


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
