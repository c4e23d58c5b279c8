"""Every head's attention weights for one source and target."""

from dataclasses import dataclass
from typing import Dict, List, Sequence

import torch
from torch import Tensor

from allennlp_t5heads.analysis.running import evaluating, make_batch
from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import SITES
from allennlp_t5heads.t5_module import T5HeadsModule
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

MAX_TOKENS = 256
START_LABEL = "<start>"

# What each site's rows and columns are called in pictures.
AXIS_TITLES = {
    "encoder": ("Source token", "Source token attended to"),
    "decoder": ("Token being predicted", "Decoder input attended to"),
    "cross": ("Token being predicted", "Source token attended to"),
}


@dataclass(frozen=True)
class SiteMaps:
    """One site's weights, [layers, heads, queries, keys], with a label for each row and column."""

    weights: Tensor
    queries: List[str]
    keys: List[str]
    softmax: bool


@dataclass(frozen=True)
class AttentionMaps:
    """The three sites. A decoder's query is labelled with the token that its slot predicts."""

    source: str
    target: str
    encoder: SiteMaps
    decoder: SiteMaps
    cross: SiteMaps

    @property
    def sites(self) -> Dict[str, SiteMaps]:
        return {site: getattr(self, site) for site in SITES}


def check_length(side: str, ids: Sequence[int]) -> None:
    if len(ids) > MAX_TOKENS:
        raise InputError(
            f"The {side} is longer than the {MAX_TOKENS} tokens that attention maps allow. "
            f"Give a shorter {side}."
        )


def attention_maps(
    module: T5HeadsModule,
    tokenizer: TextTokenizer,
    source_ids: Sequence[int],
    target_ids: Sequence[int],
) -> AttentionMaps:
    """The weights of one teacher-forced pass, as float32 on the CPU."""
    check_length("source", source_ids)
    check_length("target", target_ids)
    weights: Dict[str, List[Tensor]] = {site: [] for site in SITES}
    softmax: Dict[str, bool] = {}

    def keep(record: HeadRecord) -> None:
        weights[record.site].append(record.weights[0].float().cpu())
        softmax[record.site] = record.softmax

    batch = make_batch(module, [source_ids], [target_ids])
    with evaluating(module):
        encoded = module.encode(batch.source_ids, batch.source_mask, probe=keep)
        module.decode(module.shift_right(batch.labels), batch.label_mask, encoded, probe=keep)

    def site(name: str, queries: List[str], keys: List[str]) -> SiteMaps:
        return SiteMaps(torch.stack(weights[name]), queries, keys, softmax[name])

    source, target = tokenizer.pieces(list(source_ids)), tokenizer.pieces(list(target_ids))
    texts = tokenizer.decode([list(source_ids), list(target_ids)], keep_sentinels=True)
    return AttentionMaps(
        source=texts[0],
        target=texts[1],
        encoder=site("encoder", source, source),
        decoder=site("decoder", target, [START_LABEL, *target[:-1]]),
        cross=site("cross", target, source),
    )
