"""A picture of how much each head matters."""

from typing import Mapping

import numpy
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from allennlp_t5heads.geometry import SITES, Geometry
from allennlp_t5heads.surgery.heads import Head

_COLOUR_RANGE = 1e5  # from the most important head down


def importance_figure(importances: Mapping[Head, float], geometry: Geometry) -> Figure:
    """A grid of layers and heads for each site, on one logarithmic scale."""
    highest = max(importances.values()) or 1.0
    lowest = min(max(min(importances.values()), highest / _COLOUR_RANGE), highest / 10)
    figure = Figure(figsize=(10, 3.4), constrained_layout=True)
    panels = figure.subplots(1, len(SITES))
    for axes, site in zip(panels, SITES):
        grid = numpy.full((geometry.num_layers(site), geometry.num_attention_heads), numpy.nan)
        for head in filter(lambda head: head.site == site, importances):
            grid[head.layer, head.head] = max(importances[head], lowest)
        image = axes.imshow(grid, norm=LogNorm(lowest, highest), aspect="auto")
        axes.set(title=site, xlabel="head")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panels[0].set_ylabel("layer")
    label = "importance (white: pruned)" if geometry.kept_heads else "importance"
    figure.colorbar(image, ax=panels, label=label)
    return figure
