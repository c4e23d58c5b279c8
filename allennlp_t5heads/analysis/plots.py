"""Charts of heads' diversity and importance, and of exposure bias."""

import math
from typing import Any, Mapping

import numpy
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from allennlp_t5heads.analysis.diversity import Diversity
from allennlp_t5heads.analysis.exposure import Exposure
from allennlp_t5heads.geometry import SITES, Geometry

# Positions that fewer targets reach than this share are too noisy to draw.
_LEAST_SHARE = 0.05
_COLOUR_RANGE = 1e5  # from the most important head down


def diversity_figure(diversity: Diversity) -> Figure:
    """A panel for each term, with a line over the layers for each site."""
    figure = Figure(figsize=(10, 3.4), constrained_layout=True)
    panels = figure.subplots(1, len(diversity.overall), sharey=True)
    for axes, term in zip(panels, diversity.overall):
        for (site, layers), marker in zip(diversity.layers.items(), "os^"):
            scores = [layer[term] or math.nan for layer in layers]
            axes.plot(scores, marker=marker, markersize=5, label=site)
        axes.axhline(1 / math.e, color="0.5", linestyle=":", label="lowest possible")
        axes.set(title=term, xlabel="layer", ylim=(0.33, 1.02))
    panels[0].set_ylabel("diversity score")
    panels[-1].legend(frameon=False)
    return _tidy(figure)


def exposure_figure(exposure: Exposure) -> Figure:
    """Accuracy and negative log-likelihood by position, with the gap shaded."""
    rows = [row for row in exposure.by_position if row.tokens >= _LEAST_SHARE * exposure.pairs]
    figure = Figure(figsize=(10, 3.4), constrained_layout=True)
    accuracy, nll = figure.subplots(1, 2)
    for axes, measure in (accuracy, "accuracy"), (nll, "nll"):
        forced = [getattr(row, f"teacher_forced_{measure}") for row in rows]
        free = [getattr(row, f"free_running_{measure}") for row in rows]
        axes.plot(forced, marker="o", markersize=3, label="teacher-forced")
        axes.plot(free, marker="s", markersize=3, label="free-running")
        axes.fill_between(range(len(rows)), forced, free, color="0.9")
        axes.set(xlabel="target position", ylim=(0, None))
    accuracy.set_title(f"accuracy (gap {100 * exposure.overall.accuracy_gap:.1f} points)")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    nll.set_title(f"negative log-likelihood (gap {exposure.overall.nll_gap:.2f})")
    nll.legend(frameon=False)
    return _tidy(figure)


def importance_figure(importances: Mapping[Any, float], geometry: Geometry) -> Figure:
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


def _tidy(figure: Figure) -> Figure:
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    return figure
