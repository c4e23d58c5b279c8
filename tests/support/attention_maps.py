"""Attention maps with known weights and chosen tokens, for testing what draws them."""

import torch

from allennlp_t5heads.analysis.attention_maps import AttentionMaps, SiteMaps

CHINESE = ["▁", "今天", "天气", "很好"]
ARABIC = ["▁الطقس", "▁جميل", "▁اليوم"]
HINDI = ["▁आज", "▁मौसम", "▁अच्छा", "▁है"]


def random_maps(source, target, layers=2, heads=3, encoder_softmax=True, kept=None):
    generator = torch.Generator().manual_seed(0)

    def site(queries, keys, softmax=True):
        energies = 3 * torch.randn(layers, heads, len(queries), len(keys), generator=generator)
        weights = energies.softmax(-1) if softmax else energies
        return SiteMaps(weights, queries, keys, softmax, kept or [list(range(heads))] * layers)

    return AttentionMaps(
        *("".join(pieces).replace("▁", " ").strip() for pieces in (source, target)),
        encoder=site(source, source, encoder_softmax),
        decoder=site(target, ["<start>", *target[:-1]]),
        cross=site(target, source),
    )
