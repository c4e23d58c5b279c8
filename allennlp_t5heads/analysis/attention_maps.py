"""Every head's attention weights for one source and target."""

import re
from dataclasses import dataclass
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.analysis.running import probe_pairs
from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import SITES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.tokenization import UNKNOWN, TextTokenizer
from allennlp_t5heads.tokenization.spec import SPACE

MAX_TOKENS = 256

# What each site's rows and columns are called in the page and the picture.
AXIS_TITLES = {
    "encoder": ("Source token", "Attends to source"),
    "decoder": ("Token predicted", "Attends to decoder input"),
    "cross": ("Token predicted", "Attends to source"),
}


class View(NamedTuple):
    """The part of the maps that a picture shows, or that a page opens on."""

    site: str
    layers: List[int]
    heads: List[int]


@dataclass(frozen=True)
class SiteMaps:
    """One site's weights. A head keeps its original number, and a pruned one has only zeros."""

    weights: Tensor  # [layers, heads, queries, keys]
    queries: List[str]
    keys: List[str]
    softmax: bool
    heads: List[List[int]]  # those that each layer has


@dataclass(frozen=True)
class AttentionMaps:
    """The three sites. In the decoder, a query is labelled with the token that it predicts."""

    source: str  # as typed, with the task's prefix and template
    target: str
    encoder: SiteMaps
    decoder: SiteMaps
    cross: SiteMaps
    unknown: str = ""  # the typed characters that became the unknown token

    @property
    def sites(self) -> Dict[str, SiteMaps]:
        return {site: getattr(self, site) for site in SITES}

    def view(
        self, site: str, layers: Optional[Sequence[int]], heads: Optional[Sequence[int]]
    ) -> View:
        """Check a choice against the model. The defaults are the last layer and every head."""
        _check_choice("The model has no site", [site], SITES)
        kept = self.sites[site].heads
        layers = list(layers or [len(kept) - 1])
        _check_choice(f"The {site} attention has no layer", layers, range(len(kept)))
        present = sorted({head for layer in layers for head in kept[layer]})
        _check_choice("The chosen layers have no head", heads or [], present)
        return View(site, layers, list(heads or present))


def _check_choice(complaint: str, chosen: Sequence, known: Sequence) -> None:
    for item in chosen:
        if item not in known:
            raise InputError(f"{complaint} {item!r}. Choose from {', '.join(map(str, known))}.")


def check_length(side: str, ids: Sequence[int]) -> None:
    if len(ids) > MAX_TOKENS:
        raise InputError(
            f"The {side} is longer than the {MAX_TOKENS} tokens that attention maps allow. "
            f"Give a shorter {side}."
        )


def attention_maps(
    module: EncoderDecoder,
    tokenizer: TextTokenizer,
    source_ids: List[int],
    target_ids: List[int],
    texts: Tuple[str, str] = ("", ""),
) -> AttentionMaps:
    """The weights of one teacher-forced pass, as float32 on the CPU, over the ids of `texts`."""
    check_length("source", source_ids)
    check_length("target", target_ids)
    source, target = (
        _labels(tokenizer, source_ids, texts[0]),
        _labels(tokenizer, target_ids, texts[1]),
    )
    labels = {
        "encoder": (source, source),
        "decoder": (target, ["<start>", *target[:-1]]),
        "cross": (target, source),
    }
    geometry = module.geometry
    sites: Dict[str, SiteMaps] = {}

    def keep(record: HeadRecord) -> None:
        if record.site not in sites:
            queries, keys = labels[record.site]
            layers, heads = geometry.num_layers(record.site), geometry.num_attention_heads
            weights = torch.zeros(layers, heads, len(queries), len(keys))
            sites[record.site] = SiteMaps(weights, queries, keys, record.softmax, [])
        sites[record.site].weights[record.layer, record.heads] = record.weights[0].float().cpu()
        sites[record.site].heads.append(list(record.heads))

    probe_pairs(module, [source_ids], [target_ids], 1, keep)
    unknown = tokenizer.unrepresentable(" ".join(texts).replace(UNKNOWN, ""))
    return AttentionMaps(texts[0], texts[1], **sites, unknown=unknown)


def _labels(tokenizer: TextTokenizer, ids: List[int], text: str) -> List[str]:
    """An unknown token is labelled with what was typed there, where that can be told."""
    labels, lacking = tokenizer.pieces(ids), tokenizer.unrepresentable(text)
    places = [place for place, token in enumerate(ids) if token == tokenizer.unk_id]
    whole = [re.escape(label.lstrip(SPACE)) for label in set(labels) if set(label) & set(lacking)]
    # A token such as <sep> may hold characters that are unknown elsewhere.
    pattern = "|".join([*sorted(whole, key=len, reverse=True), f"([{re.escape(lacking)}]+)"])
    runs = list(filter(None, re.findall(pattern, text))) if lacking else []
    for place, run in zip(places, runs if len(runs) == len(places) else [""] * len(places)):
        labels[place] = f"{UNKNOWN}({run})" if run.strip(UNKNOWN) else UNKNOWN
    return labels
