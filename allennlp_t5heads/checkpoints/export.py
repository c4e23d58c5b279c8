"""Writing a module as a checkpoint that transformers 4 and 5 load with the same logits."""

import json
from typing import Any, Dict, List

import torch
from safetensors.torch import save_file

from allennlp_t5heads.checkpoints.checkpoint import Checkpoint
from allennlp_t5heads.checkpoints.overrides import ATTENTION_KEYS
from allennlp_t5heads.checkpoints.transformers_format import (
    CONFIG_KEYS,
    EMBEDDING_ALIASES,
    EMBEDDINGS,
    OUTPUT_MATRIX,
    their_name,
)
from allennlp_t5heads.checkpoints.weight_files import SAFETENSORS_FILE, Tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_folder
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

_FIXED_IN_T5 = {
    "bias": False,
    "norm": "rms",
    "norm_position": "pre",
    "scale_embeddings": False,
    "scale_energies": False,
}


def write_folder(checkpoint: Checkpoint, path: PathLike, force: bool = False) -> None:
    export_checkpoint(checkpoint.build(), checkpoint.tokenizer, path, force)


def export_checkpoint(
    module: EncoderDecoder, tokenizer: TextTokenizer, folder: PathLike, force: bool = False
) -> None:
    """Write config.json, the weights and the tokenizer into a new `folder`."""
    geometry = module.geometry
    require_expressible(geometry)
    with new_folder(folder, force) as staging:
        config = json.dumps(transformers_config(geometry), indent=2, sort_keys=True)
        (staging / "config.json").write_text(config + "\n", encoding="utf-8")
        tokenizer.save(staging)
        tensors = _exported_tensors(module)
        # transformers 4.20 reads only the pickle; later releases prefer safetensors.
        torch.save(tensors, staging / "pytorch_model.bin")
        save_file(tensors, str(staging / SAFETENSORS_FILE), metadata={"format": "pt"})
        (staging / SAFETENSORS_FILE).chmod((staging / "config.json").stat().st_mode)


def require_expressible(geometry: Geometry) -> None:
    reasons = differences_from_t5(geometry)
    if geometry.attention_norm_epsilon not in (None, geometry.norm_epsilon):
        reasons.append(
            f"attention_norm_epsilon ({geometry.attention_norm_epsilon}) differs from "
            f"norm_epsilon ({geometry.norm_epsilon})"
        )
    if reasons:
        raise InputError(
            f"The T5 of transformers cannot express this model: {'; '.join(reasons)}. "
            "Ship it as an archive instead."
        )


def differences_from_t5(geometry: Geometry) -> List[str]:
    """The settings that no published T5 has, in words."""
    reasons = [
        f"{key} is {getattr(geometry, key)['type']}, not dot_product"
        for key in ATTENTION_KEYS
        if getattr(geometry, key)["type"] != "dot_product"
    ]
    reasons += [
        f"{key} is {getattr(geometry, key)!r}, not {value!r}"
        for key, value in _FIXED_IN_T5.items()
        if getattr(geometry, key) != value
    ]
    if not geometry.positions.startswith("relative"):
        reasons.append(f"positions are {geometry.positions}, not relative")
    if geometry.value_size != geometry.attention_head_size:
        reasons.append(
            f"value_head_size ({geometry.value_size}) differs from attention_head_size "
            f"({geometry.attention_head_size})"
        )
    return reasons


def transformers_config(geometry: Geometry) -> Dict[str, Any]:
    # An untied `t5` computes what `mt5` does, and every release of transformers agrees on it.
    family = "umt5" if geometry.positions == "relative_per_layer" else "t5"
    gated = geometry.gated_feedforward
    activation = "gelu" if gated and geometry.activation == "gelu_new" else geometry.activation
    return {
        **{theirs: getattr(geometry, ours) for ours, theirs in CONFIG_KEYS.items()},
        "model_type": family,
        "architectures": [f"{family.upper()}ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "feed_forward_proj": f"gated-{activation}" if gated else activation,
        "dense_act_fn": geometry.activation,
        "is_gated_act": gated,
        "tie_word_embeddings": _exports_tied(geometry),
    }


def _exports_tied(geometry: Geometry) -> bool:
    """transformers 4 has one switch for two facts: tied and scaled, or neither."""
    return geometry.tie_word_embeddings and geometry.scale_output


def _exported_tensors(module: EncoderDecoder) -> Tensors:
    geometry = module.geometry
    tensors = {
        name: tensor.cpu().contiguous()
        for name, tensor in module.state_dict().items()
        if name not in EMBEDDING_ALIASES
    }
    if _exports_tied(geometry):
        tensors.pop(OUTPUT_MATRIX, None)
    elif geometry.scale_output:
        tensors[OUTPUT_MATRIX] = tensors[OUTPUT_MATRIX] * geometry.hidden_size**-0.5
    elif geometry.tie_word_embeddings:
        tensors[OUTPUT_MATRIX] = tensors[EMBEDDINGS].clone()
    return {their_name(name): tensor for name, tensor in tensors.items()}
