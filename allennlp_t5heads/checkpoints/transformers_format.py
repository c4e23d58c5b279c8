"""A transformers config.json: the geometry that it declares, and how its weights correct that."""

import json
import re
from typing import Any, Collection, Dict, List, Optional, Tuple

from allennlp_t5heads.checkpoints.weight_names import (
    EMBEDDINGS,
    OUTPUT_MATRIX,
    our_name,
    sharing_in,
)
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import ACTIVATIONS, Geometry
from allennlp_t5heads.layers.lazy import Entries

# Geometry's field -> the key in config.json.
CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "attention_head_size": "d_kv",
    "feedforward_size": "d_ff",
    "num_encoder_layers": "num_layers",
    "num_decoder_layers": "num_decoder_layers",
    "relative_attention_num_buckets": "relative_attention_num_buckets",
    "relative_attention_max_distance": "relative_attention_max_distance",
    "norm_epsilon": "layer_norm_epsilon",
    "dropout": "dropout_rate",
    "pad_token_id": "pad_token_id",
    "eos_token_id": "eos_token_id",
    "decoder_start_token_id": "decoder_start_token_id",
}
_REQUIRED_KEYS = ("vocab_size", "d_model", "num_heads", "d_kv", "d_ff", "num_layers")
# The search keys that config.json held before generation_config.json, at transformers' defaults.
SEARCH_DEFAULTS: Dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(
        ["length_penalty", "repetition_penalty", "temperature", "top_p", "typical_p"], 1.0
    ),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["do_sample", "early_stopping"], False),
    **dict.fromkeys(["max_new_tokens", "min_new_tokens", "bad_words_ids", "suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens"]),
    "diversity_penalty": 0.0,
    "max_length": 20,
    "top_k": 50,
}
_FAMILIES = ("t5", "mt5", "umt5")
_ACTIVATION_SYNONYMS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}
_LATER_BIAS_TABLE = re.compile(r"\.blocks\.[1-9]\d*\.layer\.0\..*relative_attention_bias")


def is_t5(config: Dict[str, Any]) -> bool:
    return _family_of(config) in _FAMILIES and any(key in config for key in _REQUIRED_KEYS)


def _family_of(config: Dict[str, Any]) -> str:
    architecture = str((config.get("architectures") or ["T5"])[0])
    named = [family for family in _FAMILIES if architecture.lower().startswith(family)]
    return config.get("model_type") or (named[0] if named else architecture)


def declared_geometry(config: Dict[str, Any], origin: str) -> Geometry:
    """What config.json alone says. The tensors have the last word on tying and umT5's tables."""
    family = _family_of(config)
    if family not in _FAMILIES:
        raise InputError(
            f"{origin} is a {family!r} model, not one of the T5 family ({', '.join(_FAMILIES)})."
        )
    absent = [key for key in _REQUIRED_KEYS if config.get(key) is None]
    if absent:
        raise InputError(f"{origin}: config.json lacks {', '.join(absent)}, which a T5 needs.")
    keys = {ours: config[key] for ours, key in CONFIG_KEYS.items() if config.get(key) is not None}
    if isinstance(keys.get("eos_token_id"), list) and keys["eos_token_id"]:
        keys["eos_token_id"] = keys["eos_token_id"][0]  # The search reads them all.
    keys.setdefault("num_decoder_layers", keys["num_encoder_layers"])
    keys.setdefault("decoder_start_token_id", keys.get("pad_token_id", 0))

    # transformers 5 calls every model tied, and records the scaling under a key of its own.
    scaled = family != "mt5" and bool(config.get("scale_decoder_outputs", may_be_tied(config)))
    keys.update(
        tie_word_embeddings=may_be_tied(config) and scaled,
        scale_output=scaled,
        positions="relative_per_layer" if family == "umt5" else "relative",
        **_feedforward_keys(config, family, origin),
    )
    try:
        return Geometry(**keys)
    except InputError as error:
        reason = re.sub(r"module\.(\w+)", lambda m: CONFIG_KEYS.get(m[1], m[1]), error.message)
        raise InputError(f"{origin}: in config.json, {reason}") from error


def is_only_generation(keys: Dict[str, Any]) -> bool:
    """Whether it has settings for a search, and no text that could be a secret."""
    values = [value for key, value in keys.items() if key != "transformers_version"]
    return bool({"eos_token_id", *SEARCH_DEFAULTS} & keys.keys()) and '"' not in json.dumps(values)


def generation_in(config: Dict[str, Any]) -> Dict[str, Any]:
    """What transformers searches by where there is no generation_config.json."""
    keys = {
        key: config[key]
        for key, usual in SEARCH_DEFAULTS.items()
        if config.get(key) not in (None, usual)
    }
    ends = config.get("eos_token_id")
    return {**keys, "eos_token_id": ends} if isinstance(ends, list) else keys


def with_generation_ids(config: Dict[str, Any], generation: Dict[str, Any]) -> Dict[str, Any]:
    """config.json with the id that transformers begins an output with."""
    starts = [generation.get("decoder_start_token_id"), generation.get("bos_token_id")]
    start = next((each for each in starts if each is not None), None)
    return config if start is None else {**config, "decoder_start_token_id": start}


def may_be_tied(config: Dict[str, Any]) -> bool:
    """Whether config.json allows the output matrix to be the embeddings."""
    return config.get("tie_word_embeddings", _family_of(config) != "mt5") is not False


def _feedforward_keys(config: Dict[str, Any], family: str, origin: str) -> Dict[str, Any]:
    kind = str(config.get("feed_forward_proj") or ("relu" if family == "t5" else "gated-gelu"))
    implied = "gelu_new" if kind == "gated-gelu" else kind.split("gated-")[-1]
    activation = str(config.get("dense_act_fn") or implied)
    activation = _ACTIVATION_SYNONYMS.get(activation, activation)
    if activation not in ACTIVATIONS:
        raise InputError(
            f"{origin}: config.json asks for the activation {activation!r} (feed_forward_proj). "
            f"These are supported, plain or gated: {', '.join(ACTIVATIONS)}."
        )
    gated = config.get("is_gated_act", kind.startswith("gated-"))
    return {"activation": activation, "gated_feedforward": gated}


def refined_by_names(geometry: Geometry, config: Dict[str, Any], names: List[str]) -> Geometry:
    """Settle what the names of the stored tensors can settle, before any is read."""
    names = list(map(our_name, names))
    if not config.get("model_type") and any(map(_LATER_BIAS_TABLE.search, names)):
        geometry = geometry.replace(positions="relative_per_layer")
    has_embeddings = any(name.endswith(EMBEDDINGS) for name in names)
    has_output_matrix = any(name.endswith(OUTPUT_MATRIX) for name in names)
    if has_embeddings != has_output_matrix and may_be_tied(config):
        geometry = geometry.replace(tie_word_embeddings=True)
    return geometry


def geometry_of_weights(
    config: Dict[str, Any], weights: Entries, overridden: Collection[str], origin: str
) -> Geometry:
    """What the weights show. config.json must agree with it, except on the `overridden` keys."""
    if not any(name.startswith("decoder.") for name in weights):
        raise InputError(f"{origin} holds no T5 decoder: a whole encoder-decoder is needed.")
    if OUTPUT_MATRIX not in weights and not may_be_tied(config):
        raise InputError(
            f"{origin} is incomplete: its config.json says that the output matrix is not tied "
            "to the embeddings (tie_word_embeddings), but lm_head.weight is missing."
        )
    declared = refined_by_names(declared_geometry(config, origin), config, list(weights))
    measured = _measured_keys(weights)
    contradictions = [
        _describe_contradiction(key, getattr(declared, key), value)
        for key, value in measured.items()
        if key not in overridden and getattr(declared, key) != value
    ]
    if contradictions:
        raise InputError(f"{origin} contradicts itself: {'; '.join(contradictions)}.")
    return declared.replace(**measured, **sharing_in(weights))


def _measured_keys(tensors: Entries) -> Dict[str, Any]:
    """The geometry keys that can be read off the shapes and names of a T5's tensors."""

    def shape(name: str) -> Optional[Tuple[int, ...]]:
        return tensors[name].shape if name in tensors and tensors[name].dim() == 2 else None

    keys: Dict[str, Any] = {}
    attention = "encoder.blocks.0.layer.0.self_attention."
    embeddings = shape(EMBEDDINGS)
    table = shape(attention + "relative_attention_bias.weight")
    query = shape(attention + "query.weight")
    feedforward = shape("encoder.blocks.0.layer.1.ff_proj.wo.weight")
    if embeddings:
        keys["vocab_size"], keys["hidden_size"] = embeddings
    if table:
        keys["relative_attention_num_buckets"], keys["num_attention_heads"] = table
    if table and query and table[1] and query[0] % table[1] == 0:
        keys["attention_head_size"] = query[0] // table[1]
    if feedforward:
        keys["feedforward_size"] = feedforward[1]
        keys["gated_feedforward"] = any(".ff_proj.wi_" in name for name in tensors)
    for stack in ("encoder", "decoder"):
        blocks = [re.match(stack + r"\.blocks\.(\d+)\.", name) for name in tensors]
        if any(blocks):
            keys[f"num_{stack}_layers"] = 1 + max(int(block[1]) for block in blocks if block)
    if any(map(_LATER_BIAS_TABLE.search, tensors)):
        keys["positions"] = "relative_per_layer"
    return keys


def _describe_contradiction(key: str, declared: Any, measured: Any) -> str:
    """A disagreement between config.json and the weights, in the words of config.json."""
    if key == "positions":
        return (
            "the weights have a position table in every layer, as umT5 does, but model_type in "
            "config.json is not 'umt5'"
        )
    if key == "gated_feedforward":
        kinds = {True: "gated", False: "not gated"}
        return (
            f"feed_forward_proj in config.json is {kinds[declared]}, but the weights are "
            f"{kinds[measured]}"
        )
    return f"{CONFIG_KEYS[key]} is {declared} in config.json, but {measured} in the weights"
