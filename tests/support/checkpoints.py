"""Small random checkpoints of every family, made and read by transformers' own classes."""

import json

import pytest
import transformers

from allennlp_t5heads.checking.reference import random_t5
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from support.tokenizer_files import write_tokenizer

_CLASS_PREFIXES = {"t5": "T5", "mt5": "MT5", "umt5": "UMT5"}
_FLAN_LIKE = {
    "d_model": 32,
    "num_heads": 3,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "decoder_start_token_id": 0,
}
_ORIGINAL_T5 = {"feed_forward_proj": "relu", "tie_word_embeddings": True, "num_heads": 4}
# Each family's model type, its tokenizer, and how it differs from Flan-T5.
_RECIPES = {
    "t5": ("t5", "t5", _ORIGINAL_T5),
    "t5_v1_1": ("t5", "t5", {}),
    "mt5": ("mt5", "mt5", {}),
    "umt5": ("umt5", "umt5", {}),
    "byt5": ("t5", "byt5", {"num_layers": 3, "num_decoder_layers": 1}),
    "wide": ("t5", "t5", {**_ORIGINAL_T5, "d_kv": 16}),
    "madlad": ("t5", "madlad", {"pad_token_id": 1, "eos_token_id": 2, "d_kv": 16}),
}
FAMILIES = tuple(_RECIPES)


def write_checkpoint(folder, family):
    """Saves a random model and its tokenizer. Skips the test if transformers lacks the family."""
    model_type, tokenizer_kind, changes = _RECIPES[family]
    model_class = _model_class(model_type)
    tokenizer = TextTokenizer.load(write_tokenizer(folder, tokenizer_kind))
    # As in published checkpoints, the model has a few more rows than the tokenizer has tokens.
    settings = {**_FLAN_LIKE, **changes, "vocab_size": len(tokenizer) + 4 * (family != "byt5")}
    model = random_t5(model_class, settings, tokenizer.eos_id, seed=FAMILIES.index(family))
    model.save_pretrained(str(folder))
    return folder


def reference_model(folder):
    """transformers' model for a checkpoint folder, in float32 and without dropout."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    return _model_class(model_type).from_pretrained(str(folder)).float().eval()


def _model_class(model_type):
    name = f"{_CLASS_PREFIXES[model_type]}ForConditionalGeneration"
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return getattr(transformers, name)
