"""Small random checkpoints of every family, made and read by transformers' own classes."""

import json

import pytest
import torch
import transformers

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
    config = model_class.config_class(**settings, tokenizer_class=None)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(FAMILIES.index(family))
        model = model_class(config)
        if not settings["tie_word_embeddings"]:  # transformers 5 ties every new model
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
        _enliven(model, tokenizer.eos_id)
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


def _enliven(model, eos_id):
    """Freshly initialised models repeat one token; these depend on their input, and can stop."""
    for name, weight in model.named_parameters():
        if "layer_norm" in name:
            weight.uniform_(0.6, 1.4)
        elif "relative_attention_bias" in name or name == "shared.weight":
            weight.normal_()
        else:
            gain = 0.7 if name.endswith((".q.weight", ".k.weight")) else 1.5
            weight.normal_(std=gain * weight.shape[1] ** -0.5)
    # Random signs stop a tied model from favouring the token that it was just given.
    final_norm = model.decoder.final_layer_norm.weight
    final_norm *= torch.randint(2, final_norm.shape) * 2 - 1

    # Point the end token along the usual decoder state, so that it wins about one step in ten,
    # but not along the first step's, so that few outputs are empty.
    source, target = torch.randint(3, 200, (2, 32, 12)) % model.config.vocab_size
    target[:, 0] = model.config.decoder_start_token_id
    states = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    best = model.eval()(input_ids=source, decoder_input_ids=target).logits.max(-1).values
    usual, first = states[0].mean((0, 1)), states[0][:, 0].mean(0)
    direction = usual - first * (usual @ first) / (first @ first)
    model.lm_head.weight[eos_id] = direction / (states[0] @ direction / best).quantile(0.9)
