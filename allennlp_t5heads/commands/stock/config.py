"""Reads a command's config, and refuses what would fail late or let --force destroy an input."""

import argparse
import re
from pathlib import Path
from typing import Any, Dict, List

from allennlp.common import Params

from allennlp_t5heads.checkpoints.stored_config import as_block
from allennlp_t5heads.commands import terminal
from allennlp_t5heads.commands.inputs import data_files, inputs_of
from allennlp_t5heads.commands.ownership import is_our_config
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import leads_out
from allennlp_t5heads.training.run_folder import RunFolder

_NAMES_A_FILE = re.compile("path|file|directory|model_name")
_NAMES_A_MODEL = ("model.model_name", "model.archive_file")
_COUNTS = re.compile(
    "batch_size|batches_per_epoch|max_instances_in_memory|max_tokens|num_epochs"
    "|num_gradient_accumulation_steps"
)


def run(args: argparse.Namespace) -> None:
    """`find-lr` and `count-instances` only need their config checked."""
    checked_config(args)
    args.stock_run(args)


def checked_config(args: argparse.Namespace, writes_config: bool = False) -> Params:
    """A command that `writes_config` does not lose the config.json of a folder that it empties."""
    try:
        params = Params.from_file(args.param_path, getattr(args, "overrides", ""))
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).strip()
        raise InputError(f"the config or its overrides cannot be read. {reason}") from error
    if is_our_config(params.params):
        terminal.make_readable()
        check_counts(params)
        _check_training(params.params)
    if hasattr(args, "serialization_dir"):
        run = RunFolder(args.serialization_dir)
        args.serialization_dir = str(run.folder)
        is_own = Path(args.param_path).resolve() == run.folder.resolve() / "config.json"
        if args.force:
            config = None if is_own and writes_config else args.param_path
            run.check_before_deleting([*files_named(params), config])
    return params


def files_named(params: Params) -> List[str]:
    named = {key: name for key, name in params.as_flat_dict().items() if _NAMES_A_FILE.search(key)}
    models = [named[key] for key in _NAMES_A_MODEL if isinstance(named.get(key), str)]
    bases = [file for model in models for file in inputs_of(model)]
    return [*data_files(params.params, list(named.values())), *bases]


def check_counts(config: Params) -> None:
    for key, value in config.as_flat_dict().items():
        if _COUNTS.fullmatch(key.split(".")[-1]) and isinstance(value, (int, float)) and value < 1:
            raise InputError(f"{key} is {value}, but must be at least 1.")


def _check_training(config: Dict[str, Any]) -> None:
    patterns = config.get("include_in_archive") or []
    if not isinstance(patterns, list) or not all(
        isinstance(each, str) and Path(each).parts and not leads_out(each) for each in patterns
    ):
        raise InputError(
            f"include_in_archive is {patterns!r}, but must list names relative to the run folder "
            'and inside it, such as ["*.png"]. An absolute path or ".." is not archived.'
        )
    if config.get("distributed") and config.get("evaluate_on_test"):
        # AllenNLP would test in one process after the others have left, and fail before archiving.
        raise InputError(
            "evaluate_on_test does not work with distributed training. Remove it, and run "
            "`allennlp evaluate` on the archive afterwards."
        )
    trainer = as_block(config.get("trainer"))
    if not isinstance(trainer.get("no_grad") or [], list):
        raise InputError("trainer.no_grad must be a list of patterns. Put it in brackets.")
    optimizer = as_block(trainer.get("optimizer"))
    scheduler = as_block(trainer.get("learning_rate_scheduler")).get("type")
    callbacks = [as_block(callback).get("type") for callback in trainer.get("callbacks") or []]
    if optimizer.get("type") == "sparse_adam":
        raise InputError("sparse_adam needs sparse gradients, which T5 lacks. Use t5heads_adamw.")
    if optimizer.get("type") == "huggingface_adafactor" and optimizer.get("relative_step", True):
        if optimizer.get("lr") is not None or scheduler not in (None, "t5heads_linear"):
            raise InputError(
                "huggingface_adafactor chooses its own learning rate. To set or schedule one, "
                'give it "lr", "relative_step": false and "scale_parameter": false.'
            )
    if "mixed_precision_backward" in callbacks and not trainer.get("use_amp"):
        raise InputError(
            "The mixed_precision_backward callback is for float16, in which T5 overflows. "
            'Remove it, and set model.precision to "bfloat16".'
        )
