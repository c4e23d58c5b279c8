"""Settings that would make a run fail late, or do other than it was told."""

import re
from pathlib import Path
from typing import Any, Dict

from allennlp.common import Params

from allennlp_t5heads.checkpoints.stored_config import as_block
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import leads_out

_COUNTS = re.compile(
    "batch_size|batches_per_epoch|max_instances_in_memory|max_tokens|num_epochs"
    "|num_gradient_accumulation_steps"
)


def check_counts(config: Params) -> None:
    for key, value in config.as_flat_dict().items():
        if _COUNTS.fullmatch(key.split(".")[-1]) and isinstance(value, (int, float)) and value < 1:
            raise InputError(f"{key} is {value}, but must be at least 1.")


def check_training(config: Dict[str, Any]) -> None:
    check_counts(Params(config))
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
