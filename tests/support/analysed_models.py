"""Tiny models and token ids for the analyses, and transformers' view of the same."""

import torch

from allennlp_t5heads.t5_module import T5HeadsModule
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer
from support.checkpoints import reference_model
from support.texts import PAIRS


def pretrained(folder, pairs=6):
    """Our module, and the ids of some sources and targets of differing lengths."""
    sources, targets = map(TextTokenizer.load(folder).encode, map(list, zip(*PAIRS[:pairs])))
    return T5HeadsModule.from_pretrained_module(str(folder)), sources, targets


def from_scratch(module_class=T5HeadsModule, **keys):
    torch.manual_seed(0)
    sizes = dict(vocab_size=40, hidden_size=10, feedforward_size=12, attention_head_size=4)
    counts = dict(num_attention_heads=3, num_encoder_layers=2, num_decoder_layers=1)
    return module_class(**{**sizes, **counts, **keys})


def attentive_reference(folder):
    """transformers' model, computing attention in the way that lets it return the weights."""
    model = reference_model(folder).requires_grad_(False)
    for part in model.modules():
        if hasattr(part, "config"):
            part.config._attn_implementation = "eager"
    return model


def reference_weights(model, source, target):
    """[layers, heads, queries, keys] at each site."""
    output = model(torch.tensor([source]), labels=torch.tensor([target]), output_attentions=True)
    sites = "encoder", "decoder", "cross"
    return {site: torch.cat(output[f"{site}_attentions"]) for site in sites}
