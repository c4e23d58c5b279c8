"""Applying a config's `module` block to the geometry of stored weights."""

from typing import Any, Dict, Mapping

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import Geometry

ATTENTION_KEYS = ("encoder_attention", "decoder_attention")
# The keys that decide which tensors exist and how large they are.
_SHAPE_KEYS = """vocab_size hidden_size num_attention_heads attention_head_size value_head_size
    feedforward_size num_encoder_layers num_decoder_layers kept_heads gated_feedforward bias norm
    norm_position positions relative_attention_num_buckets tie_word_embeddings share_embeddings
    """.split()
_REMEDY = "Remove the key, or set load_weights to false to train that model from random weights."


def override(stored: Geometry, changes: Mapping[str, Any], origin: str) -> Geometry:
    """`stored` with `changes`, none of which may contradict the weights that it describes."""
    wanted = stored.replace(**changes)
    has_position_table = stored.positions == "learned" or any(
        getattr(stored, key)["type"] != "dot_product" for key in ATTENTION_KEYS
    )
    for key in _SHAPE_KEYS + (["max_positions"] if has_position_table else []):
        attribute = "value_size" if key == "value_head_size" else key
        refuse_change(key, getattr(wanted, attribute), getattr(stored, attribute), origin)
    blocks: Dict[str, Any] = {}
    for key in ATTENTION_KEYS:
        stored_block, wanted_block = getattr(stored, key), getattr(wanted, key)
        if isinstance(changes.get(key), Mapping):
            wanted_block = changes[key]  # a partial block keeps the stored type
        for option in sorted(wanted_block.keys() & stored_block.keys(), key="type".__ne__):
            refuse_change(f"{key}.{option}", wanted_block[option], stored_block[option], origin)
        blocks[key] = {**stored_block, **wanted_block}
    return wanted.replace(**blocks)


def refuse_change(key: str, wanted: Any, stored: Any, origin: str) -> None:
    if wanted != stored:
        raise InputError(
            f"module.{key} is {wanted!r}, but the weights of {origin} have {stored!r}. {_REMEDY}"
        )


def without_precomputation(geometry: Geometry) -> Geometry:
    blocks = {key: dict(getattr(geometry, key)) for key in ATTENTION_KEYS}
    for block in blocks.values():
        block.pop("precomputed", None)
    return geometry.replace(**blocks)
