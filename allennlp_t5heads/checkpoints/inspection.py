"""What can be said about a model without reading its weights."""

from typing import Any, Dict, List

import torch

from allennlp_t5heads.checkpoints.assembly import find_module_class
from allennlp_t5heads.checkpoints.export import differences_from_t5
from allennlp_t5heads.checkpoints.source import PublishedSource, Source, StockSource
from allennlp_t5heads.t5_module import T5HeadsModule

_FLOAT32_BYTES = 4
_COPIES_UNDER_ADAM = 4  # the weights, their gradients and two moments


def inspect_source(source: Source) -> Dict[str, Any]:
    """Head geometry, parameter counts, memory, and what stock AllenNLP would make of it."""
    geometry = source.geometry
    module = find_module_class(source.module_type).from_geometry(geometry, initialize=False)
    parameters = count_parameters(module)
    obstacles = _stock_obstacles(source)
    return {
        "model": source.name,
        "module_type": source.module_type,
        "geometry": {**geometry.to_dict(), "value_head_size": geometry.value_size},
        "inner_width": geometry.num_attention_heads * geometry.attention_head_size,
        "heads_divide_width": geometry.hidden_size % geometry.num_attention_heads == 0,
        "parameters": parameters,
        "memory_bytes": {
            "weights": parameters["total"] * _FLOAT32_BYTES,
            "training": parameters["total"] * _FLOAT32_BYTES * _COPIES_UNDER_ADAM,
        },
        "stock_allennlp": {
            "loads": not obstacles,
            "obstacles": obstacles,
            "silent_errors": _stock_mistakes(source),
        },
    }


def count_parameters(module: T5HeadsModule) -> Dict[str, int]:
    """Stored numbers by kind. Tied matrices count once, and precomputed tables count too."""
    counts = dict.fromkeys(("vocabulary", "attention", "feedforward", "other"), 0)
    tensors: Dict[int, torch.Tensor] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) not in tensors:
            tensors[id(tensor)] = tensor
            counts[_kind(name)] += tensor.numel()
    return {"total": sum(counts.values()), **counts}


def _kind(name: str) -> str:
    parts = set(name.split("."))
    if parts & {"token_embeddings", "lm_head"}:
        return "vocabulary"
    if parts & {"self_attention", "enc_dec_attention"}:
        return "attention"
    return "feedforward" if "ff_proj" in parts else "other"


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
    if (geometry.activation, geometry.gated_feedforward) not in {
        ("relu", False),
        ("gelu_new", True),
    }:
        obstacles.append("its feed-forward layers are neither relu nor gated-gelu")
    if not isinstance(source, PublishedSource):
        obstacles.append("it was saved by this plugin")
    elif not source.location.has("pytorch_model.bin"):
        obstacles.append("it has no pytorch_model.bin")
    return obstacles


def _stock_mistakes(source: Source) -> List[str]:
    """Where the stock layers would compute another model without saying so."""
    if not isinstance(source, PublishedSource):
        return []
    geometry = source.geometry
    checks = [
        (geometry.scale_output, "it scales the decoder's output, which this model does not"),
        (geometry.norm_epsilon == 1e-6, "it ignores layer_norm_epsilon around attention"),
        (
            geometry.relative_attention_max_distance == 128,
            "it ignores relative_attention_max_distance",
        ),
    ]
    return [mistake for is_right, mistake in checks if not is_right]
