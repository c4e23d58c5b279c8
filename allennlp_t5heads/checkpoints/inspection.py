"""What can be said about a model without reading its weights."""

from typing import Any, Dict, List, Mapping, Sequence, Type

from torch import Tensor

from allennlp_t5heads.checkpoints.export import differences_from_t5
from allennlp_t5heads.checkpoints.footprint import PROCESSES, memory_needs
from allennlp_t5heads.checkpoints.source import PublishedSource, Source, StockSource
from allennlp_t5heads.checkpoints.stored_config import only_registered_parts
from allennlp_t5heads.checkpoints.weight_files import PICKLE_FILE
from allennlp_t5heads.layers.lazy import entries_of
from allennlp_t5heads.layers.precision import FLOAT32_BYTES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

_KINDS = {
    "vocabulary": {"token_embeddings", "lm_head"},
    "attention": {"self_attention", "enc_dec_attention"},
    "feedforward": {"ff_proj"},
}


def inspect_source(
    source: Source,
    module_class: Type[EncoderDecoder] = EncoderDecoder,
    processes: Sequence[int] = PROCESSES,
) -> Dict[str, Any]:
    """Head geometry, parameter counts, memory, and what stock AllenNLP would make of it."""
    geometry = source.geometry
    with only_registered_parts(source.name):
        module = module_class.from_geometry(geometry, initialize=False)
    counts = count_parameters(dict(module.named_parameters()))
    needs, obstacles = memory_needs(module, processes), _stock_obstacles(source)
    if source.precision != "float32":  # A narrow archive predicts in no other.
        for job in ("predict", "cache"):
            needs[job] = {source.precision: needs[job][source.precision]}
    return {
        "model": source.name,
        "module_type": source.module_type,
        "task": source.task.to_json(),
        "geometry": {**geometry.to_dict(), "value_head_size": geometry.value_size},
        "inner_width": geometry.num_attention_heads * geometry.attention_head_size,
        "heads_divide_width": geometry.hidden_size % geometry.num_attention_heads == 0,
        "parameters": counts,
        "memory_bytes": {
            "weights": counts["total"] * FLOAT32_BYTES,
            "training": needs["train"]["float32"]["alone"],
            **needs,
        },
        "stock_allennlp": {
            "loads": not obstacles,
            "obstacles": obstacles,
            "silent_errors": _stock_mistakes(source) if isinstance(source, PublishedSource) else [],
        },
    }


def count_parameters(weights: Mapping[str, Tensor]) -> Dict[str, int]:
    counts = dict.fromkeys((*_KINDS, "other"), 0)
    for name, tensor in entries_of(weights).items():
        kinds = (kind for kind, parts in _KINDS.items() if parts & set(name.split(".")))
        counts[next(kinds, "other")] += tensor.numel()
    return {"total": sum(counts.values()), **counts}


def _stock_obstacles(source: Source) -> List[str]:
    """Why the `t5` of allennlp-models would stop with an error."""
    if isinstance(source, StockSource):
        return []
    geometry = source.geometry
    obstacles = differences_from_t5(geometry)
    if geometry.hidden_size % geometry.num_attention_heads:
        obstacles.append(
            f"the hidden size ({geometry.hidden_size}) is not a multiple of the number of "
            f"attention heads ({geometry.num_attention_heads})"
        )
    if geometry.positions == "relative_per_layer":
        obstacles.append("every layer has its own position table")
    if geometry.activation != ("gelu_new" if geometry.gated_feedforward else "relu"):
        obstacles.append("its feed-forward layers are neither relu nor gated-gelu")
    if not isinstance(source, PublishedSource):
        obstacles.append("it was saved by this plugin")
    elif not source.location.has(PICKLE_FILE):
        obstacles.append(f"it has no {PICKLE_FILE}")
    return obstacles


def _stock_mistakes(source: Source) -> List[str]:
    """Where the stock layers would compute another model without saying so."""
    geometry = source.geometry
    distance = geometry.relative_attention_max_distance
    is_right = {
        "it scales the decoder's output, which this model does not": geometry.scale_output,
        "it ignores layer_norm_epsilon around attention": geometry.norm_epsilon == 1e-6,
        "it ignores relative_attention_max_distance": distance == 128,
    }
    return [mistake for mistake in is_right if not is_right[mistake]]
