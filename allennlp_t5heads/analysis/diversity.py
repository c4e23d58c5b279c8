"""How much the heads of each layer differ: exp(Dis) for the three disagreement terms."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import mean
from typing import Dict, List, Optional, Tuple

from allennlp_t5heads.analysis.running import IdLists, batches, evaluating
from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.geometry import SITES
from allennlp_t5heads.t5_module import T5HeadsModule
from allennlp_t5heads.training.disagreement import TERMS

Scores = Dict[str, Optional[float]]  # by term; "position" is None without a softmax


@dataclass(frozen=True)
class Diversity:
    """Scores between 1/e and 1; higher is more diverse. Dis is averaged before the exp."""

    pairs: int
    overall: Scores
    sites: Dict[str, Scores]
    layers: Dict[str, List[Scores]]


def head_diversity(
    module: T5HeadsModule, sources: IdLists, targets: IdLists, batch_size: int = 32
) -> Diversity:
    """Score every site and layer on teacher-forced pairs. Each real token counts equally."""
    sums: Dict[Tuple[str, int, str], float] = defaultdict(float)
    tokens: Dict[Tuple[str, int, str], int] = defaultdict(int)

    def tally(record: HeadRecord) -> None:
        for term, disagreement in TERMS.items():
            if record.softmax or term != "position":
                per_token = disagreement(record)
                sums[record.site, record.layer, term] += float(per_token.double().sum())
                tokens[record.site, record.layer, term] += len(per_token)

    with evaluating(module):
        for batch in batches(module, sources, targets, batch_size):
            encoded = module.encode(batch.source_ids, batch.source_mask, probe=tally)
            module.decode(module.shift_right(batch.labels), batch.label_mask, encoded, probe=tally)

    def score(key: Tuple[str, int, str]) -> Optional[float]:
        return math.exp(sums[key] / tokens[key]) if key in sums else None

    layers = {
        site: [
            {term: score((site, layer, term)) for term in TERMS}
            for layer in sorted({layer for name, layer, _ in sums if name == site})
        ]
        for site in SITES
    }
    sites = {site: _combine(layers[site]) for site in SITES}
    return Diversity(len(sources), _combine(list(sites.values())), sites, layers)


def _combine(parts: List[Scores]) -> Scores:
    """The geometric mean, which is exp of the mean Dis. A term missing anywhere stays missing."""
    combined: Scores = {}
    for term in TERMS:
        logs = [math.log(score) for part in parts if (score := part[term]) is not None]
        combined[term] = math.exp(mean(logs)) if len(logs) == len(parts) else None
    return combined
