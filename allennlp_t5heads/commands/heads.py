"""Score how much a model's attention heads differ, by site and layer.

The scores are exp(Dis) for the subspace, position and output disagreement terms. They lie between
0.368 (identical heads) and 1.
"""

import argparse
from typing import List

from allennlp_t5heads.analysis.diversity import Diversity, Scores, head_diversity
from allennlp_t5heads.commands.analysis_options import add_measuring, measure_and_report

add_arguments = add_measuring


def run(args: argparse.Namespace) -> None:
    from allennlp_t5heads.analysis.plots import diversity_figure

    measure_and_report(args, head_diversity, _table, diversity_figure)


def _table(diversity: Diversity) -> str:
    lines = [f"{'site':8}{'layer':>6}" + "".join(f"{term:>10}" for term in diversity.overall)]
    lines[0] += "  heads"
    for site, layers in diversity.layers.items():
        for layer, (scores, heads) in enumerate(zip(layers, diversity.heads[site])):
            lines.append(f"{_row(site, str(layer), scores)}  {_ranges(heads)}")
        lines += [_row(site, "all", diversity.sites[site]), ""]
    lines += [_row("all", "all", diversity.overall), ""]
    lines.append(f"Pairs: {diversity.pairs:,}. Scores run from 0.368 to 1; higher is more diverse.")
    if len({len(heads) for layers in diversity.heads.values() for heads in layers}) > 1:
        lines.append("Fewer heads score lower: compare only layers with equally many.")
    if diversity.overall["position"] is None:
        lines.append("Attention without a softmax has no position score.")
    return "\n".join(lines)


def _ranges(heads: List[int]) -> str:
    """Consecutive numbers joined, as in 0-2,5."""
    starts = [head for head in heads if head - 1 not in heads]
    ends = [head for head in heads if head + 1 not in heads]
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, ends))


def _row(site: str, layer: str, scores: Scores) -> str:
    cells = ("-" if score is None else f"{score:.3f}" for score in scores.values())
    return f"{site:8}{layer:>6}" + "".join(f"{cell:>10}" for cell in cells)
