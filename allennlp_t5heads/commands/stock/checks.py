"""Settings that AllenNLP accepts and fails on later, often with a traceback, for our models."""

from typing import Any, Dict

from allennlp.common import Params

from allennlp_t5heads.errors import InputError

_COUNTS = (
    "batch_size",
    "batches_per_epoch",
    "max_instances_in_memory",
    "max_tokens",
    "num_epochs",
    "num_gradient_accumulation_steps",
)


def check_counts(config: Params) -> None:
    for key, value in config.as_flat_dict().items():
        if key.rpartition(".")[2] in _COUNTS and isinstance(value, (int, float)) and value < 1:
            raise InputError(f"{key} is {value}, but must be at least 1.")


def check_training(config: Params) -> None:
    check_counts(config)
    if config.params.get("distributed") and config.params.get("evaluate_on_test"):
        # AllenNLP would test in one process after the others have left, and fail before archiving.
        raise InputError(
            "evaluate_on_test does not work with distributed training. Remove it, and run "
            "`allennlp evaluate` on the archive afterwards."
        )
    distributed = _block(config.params.get("distributed"))
    if _block(distributed.get("ddp_accelerator")).get("type") == "fairscale_fsdp":
        if -1 in distributed.get("cuda_devices", ()):
            raise InputError("fairscale_fsdp cannot shard across CPUs. Remove ddp_accelerator.")
    trainer = _block(config.params.get("trainer"))
    optimizer = _block(trainer.get("optimizer"))
    scheduler = _block(trainer.get("learning_rate_scheduler")).get("type")
    callbacks = [_block(callback).get("type") for callback in trainer.get("callbacks") or []]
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


def _block(value: Any) -> Dict[str, Any]:
    """A config may give a type's name in place of its block."""
    return value if isinstance(value, dict) else {"type": value}
