"""What tensors are called: here, in transformers, and inside the wrappers that train a model."""

import re
from typing import Any, Dict, Mapping, Tuple, TypeVar

import torch
from torch import Tensor

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.lazy import Entries, LazyTensor

Tensors = Dict[str, Tensor]
Value = TypeVar("Value", Tensor, LazyTensor)

MODULE_PREFIX = "t5."  # the Model's attribute
EMBEDDINGS = "token_embeddings.weight"
ENCODER_EMBEDDINGS = "encoder." + EMBEDDINGS
DECODER_EMBEDDINGS = "decoder." + EMBEDDINGS
OUTPUT_MATRIX = "lm_head.weight"

# Dot-separated parts of a tensor's name: theirs -> ours.
_OUR_PARTS = {
    "embed_tokens": "token_embeddings",
    "block": "blocks",
    "SelfAttention": "self_attention",
    "EncDecAttention": "enc_dec_attention",
    "DenseReluDense": "ff_proj",
    "q": "query",
    "k": "key",
    "v": "value",
    "o": "output",
}
_THEIR_PARTS = {ours: theirs for theirs, ours in _OUR_PARTS.items()}
# Compiling, checkpointing or sharding a part of a model puts one of these in its names.
_WRAPPER = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
# Every model has this tensor, and what stands before its name stands before all the others.
_LANDMARK = re.compile(r"(.*)encoder\.blocks?\.0\.layer\.0\.layer_norm\.weight")
# Early checkpoints hold this table, which no implementation has ever used.
_UNUSED_TABLE = "decoder.blocks.0.layer.1.enc_dec_attention.relative_attention_bias.weight"


def our_name(name: str) -> str:
    if ".blocks." in name:  # already ours, and a user's attention may have a part called q
        return name
    name = re.sub(r"^shared\.", "token_embeddings.", name)
    return ".".join(_OUR_PARTS.get(part, part) for part in name.split("."))


def their_name(name: str) -> str:
    if name == EMBEDDINGS:
        return "shared.weight"
    return ".".join(_THEIR_PARTS.get(part, part) for part in name.split("."))


def split_state(state: Entries, origin: str) -> Tuple[Entries, Entries]:
    """The T5's tensors under our names, whatever wrapped it, and the tensors beside it."""
    state = {_WRAPPER.sub("", name): tensor for name, tensor in state.items()}
    prefixes = [match[1] for match in map(_LANDMARK.fullmatch, state) if match]
    if any(name.startswith(MODULE_PREFIX) for name in state):
        prefixes = [MODULE_PREFIX]
    if len(prefixes) > 1:
        raise InputError(
            f"{origin} holds {len(prefixes)} models, under {' and '.join(map(repr, prefixes))}. "
            "Save the state dict of the one that you want in a file of its own."
        )
    prefix = prefixes[0] if prefixes else ""
    inside = [name for name in state if name.startswith(prefix)]
    tensors = {our_name(name[len(prefix) :]): state.pop(name) for name in inside}
    tensors.pop(_UNUSED_TABLE, None)
    return tensors, state


def with_aliases(weights: Mapping[str, Value]) -> Dict[str, Value]:
    """A shared matrix under all of its names, as a module's state dict has it."""
    names = (EMBEDDINGS, ENCODER_EMBEDDINGS, DECODER_EMBEDDINGS, OUTPUT_MATRIX)
    return {**dict.fromkeys(names, weights[EMBEDDINGS]), **weights}


def without_aliases(weights: Entries, tie: bool, share: bool = True) -> Entries:
    """Each matrix once. The output matrix or the encoder's embeddings stay if they differ from
    the decoder's embeddings, or if `tie` or `share` is false."""
    weights = dict(weights)
    names = (DECODER_EMBEDDINGS, EMBEDDINGS, ENCODER_EMBEDDINGS, *[OUTPUT_MATRIX] * tie)
    stored = [weights[name] for name in names if name in weights]
    if not stored:
        return weights  # Building the module will name what is missing.
    # transformers' `shared` matrix is used only by the parts that have none of their own.
    shared = weights.get(EMBEDDINGS, stored[0])
    weights[EMBEDDINGS] = weights.pop(DECODER_EMBEDDINGS, shared)
    for name, may_be_alias in ((ENCODER_EMBEDDINGS, share), (OUTPUT_MATRIX, tie)):
        if may_be_alias and _same_matrix(weights.setdefault(name, shared), weights[EMBEDDINGS]):
            del weights[name]
    return weights


def sharing_in(weights: Mapping[str, Any]) -> Dict[str, bool]:
    """The geometry keys that say which matrices are one, for weights without aliases."""
    return {
        "share_embeddings": ENCODER_EMBEDDINGS not in weights,
        "tie_word_embeddings": OUTPUT_MATRIX not in weights,
    }


def _same_matrix(first: LazyTensor, second: LazyTensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype or not first.dim():
        return False
    return first is second or all(map(torch.equal, first.blocks(), second.blocks()))
