"""Tiny checkpoints of every kind of attention, and ways to compare them after surgery."""

import torch

from allennlp_t5heads import Examples
from allennlp_t5heads.surgery.heads import attentions_of
from support.checkpoint_edits import random_checkpoint
from support.texts import PAIRS

# With the 2017 backbone, which has biases and scales its energies. Encoder, then decoder.
PLAIN_VARIANTS = ["dot_product shaw", "shaw linear", "fnet gaussian"]
GATED_VARIANTS = ["aposnet rposnet", "gated_linear aposnet", "rposnet aposnet precomputed"]
VARIANTS = PLAIN_VARIANTS + GATED_VARIANTS


def variant(base, name):
    encoder, decoder, *precomputed = name.split()
    torch.manual_seed(0)
    checkpoint = random_checkpoint(
        base,
        type="transformer",
        hidden_size=16,
        num_attention_heads=4,
        attention_head_size=6,
        feedforward_size=16,
        num_encoder_layers=1,
        num_decoder_layers=2,
        max_positions=64,
        encoder_attention=encoder,
        decoder_attention=decoder,
    )
    module = checkpoint.build()
    for weight in module.parameters():  # Biases start at 0 and gains at 1, which hides mistakes.
        weight.data += 0.1 * torch.randn_like(weight)
    if precomputed:
        module.precompute()
    return checkpoint.with_module(module)


def edited(checkpoint, edit):
    """A copy after `edit(attentions)` has changed its attentions in place."""
    copy = checkpoint.replace(weights={name: t.clone() for name, t in checkpoint.weights.items()})
    with torch.no_grad():
        edit(attentions_of(copy.build()))
    return copy


def rows_of(attention, head):
    """Where a head lies among the values' rows and the output matrix's columns."""
    start = attention.heads.index(head) * attention.value_head_size
    return slice(start, start + attention.value_head_size)


def silenced(checkpoint, heads):
    def silence(attentions):
        for site, layer, head in heads:
            attention = attentions[site, layer]
            attention.output.weight[:, rows_of(attention, head)] = 0

    return edited(checkpoint, silence)


@torch.no_grad()
def logits(checkpoint, pairs=PAIRS):
    """Those of the real tokens, under teacher forcing."""
    examples = Examples(checkpoint, pairs, batch_size=len(pairs))
    module = examples.load(checkpoint)
    return module.logits(next(examples.batches()).decode(module).hidden)


def assert_same_logits(one, other, tolerance=1e-4):
    torch.testing.assert_close(logits(one), logits(other), rtol=0, atol=tolerance)


def distance(one, other):
    return float((logits(one) - logits(other)).square().mean())
