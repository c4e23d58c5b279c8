"""What surgery saves: parameters, and the keys and values that decoding keeps."""

from typing import Dict

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.checkpoints.inspection import count_parameters
from allennlp_t5heads.surgery.heads import all_heads, blank_attentions

_FLOAT32_BYTES = 4


def sizes_of(checkpoint: Checkpoint) -> Dict[str, int]:
    """The cache is counted in float32, for one source token and one output token."""
    geometry, parameters = checkpoint.geometry, count_parameters(checkpoint.weights)
    cached = sum(
        getattr(attention, part).out_features
        for (site, _), attention in blank_attentions(geometry).items()
        for part in ("key", "value")
        if site != "encoder" and hasattr(attention, part)
    )
    return {
        "num_heads": len(all_heads(geometry)),
        "head_size": geometry.attention_head_size,
        "value_size": geometry.value_size,
        "attention_parameters": parameters["attention"],
        "parameters": parameters["total"],
        "cache_bytes": cached * _FLOAT32_BYTES,
    }
