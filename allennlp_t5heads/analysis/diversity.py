"""How much the heads of each layer differ: exp(Dis) for the three disagreement terms."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Dict, List, Optional, Tuple

from allennlp_t5heads.analysis.running import probe_pairs
from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.geometry import SITES
from allennlp_t5heads.layers.batches import IdLists
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.training.disagreement import TERMS

Scores = Dict[str, Optional[float]]  # by term; "position" is None without a softmax


@dataclass(frozen=True)
class Diversity:
    """Scores between 1/e and 1; higher is more diverse. Dis is averaged before the exp."""

    pairs: int
    overall: Scores
    sites: Dict[str, Scores]
    layers: Dict[str, List[Scores]]
    heads: Dict[str, List[List[int]]]  # those that each layer has, by their original numbers


def head_diversity(
    module: EncoderDecoder, sources: IdLists, targets: IdLists, batch_size: int = 32
) -> Diversity:
    """Score every site and layer on teacher-forced pairs. Each real token counts equally."""
    sums: Dict[Tuple[str, int, str], float] = defaultdict(float)
    tokens: Dict[Tuple[str, int, str], int] = defaultdict(int)

    def tally(record: HeadRecord) -> None:
        for term, disagreement in TERMS.items():
            if record.softmax or term != "position":
                per_token = disagreement(record)
                sums[record.site, record.layer, term] += float(per_token.cpu().double().sum())
                tokens[record.site, record.layer, term] += len(per_token)

    probe_pairs(module, sources, targets, batch_size, tally)
    scores = {key: math.exp(total / tokens[key]) for key, total in sums.items()}
    layers, heads = {}, {}
    for site in SITES:
        numbers = range(module.geometry.num_layers(site))
        layers[site] = [{term: scores.get((site, n, term)) for term in TERMS} for n in numbers]
        heads[site] = [module.geometry.heads_at(site, n) for n in numbers]
    sites = {site: _combine(layers[site]) for site in SITES}
    return Diversity(len(sources), _combine(list(sites.values())), sites, layers, heads)


def _combine(parts: List[Scores]) -> Scores:
    """The geometric mean, which is exp of the mean Dis. A term missing anywhere stays missing."""
    combined: Scores = {}
    for term in TERMS:
        known = [score for part in parts if (score := part[term]) is not None]
        combined[term] = geometric_mean(known) if len(known) == len(parts) else None
    return combined
