"""Attention maps as a labelled grid of heads, for saving as a picture."""

import math
import warnings
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Tuple

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from allennlp_t5heads.analysis.attention_maps import AXIS_TITLES, AttentionMaps, SiteMaps, View
from allennlp_t5heads.analysis.fonts import covering_families
from allennlp_t5heads.errors import InputError

MAX_PIXELS = 50_000_000
DPI = 100

# Sizes are in pixels. Cells keep their size, so labels stay legible and the picture grows.
_CELL = 16
_GAP = 14
_TITLE = 24
_TITLE_WIDTH = 120
_LABEL_POINTS = 9
_SHORT_TEXT = 32  # tokens; beyond it an outer label is too far away, so each panel gets its own
_WIDEST_ROW = 4000
_SITE_NAMES = {
    "encoder": "Encoder self-attention",
    "decoder": "Decoder self-attention",
    "cross": "Cross-attention",
}


def save_attention_picture(
    maps: AttentionMaps,
    path: Path,
    site: str = "cross",
    layers: Optional[Sequence[int]] = None,
    heads: Optional[Sequence[int]] = None,
) -> None:
    """Draw the chosen heads (default: all) of the chosen layers (default: the last) as a PNG."""
    with warnings.catch_warnings():
        # One warning about fonts replaces matplotlib's one for each character.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = attention_figure(maps, maps.view(site, layers, heads))
        figure.savefig(path, format="png", dpi=DPI)


def attention_figure(maps: AttentionMaps, view: View) -> Figure:
    site = maps.sites[view.site]
    queries, keys = _bare(site.queries), _bare(site.keys)
    figure = Figure(dpi=DPI)
    style = {
        "family": covering_families("".join(queries + keys)),
        "size": _LABEL_POINTS,
        "parse_math": False,
    }
    left, below = (_widest(figure, labels, style) + _GAP for labels in (queries, keys))
    label_each = max(len(queries), len(keys)) > _SHORT_TEXT
    width = _CELL * len(keys)
    height = _CELL * len(queries)
    across = max(width, _TITLE_WIDTH) + _GAP + (left if label_each else 0)
    down = height + _TITLE + (below if label_each else 0)

    panels = [(layer, head) for layer in view.layers for head in view.heads]
    columns = _columns(len(view.heads), len(view.layers), across, down)
    rows = len(panels) // columns
    x0, y0 = left + _TITLE + 6, 2 * _TITLE + _GAP
    grid_right = x0 + (columns - 1) * across + max(width, _TITLE_WIDTH)
    grid_bottom = y0 + (rows - 1) * down + height
    size = max(grid_right + 90, 400), max(grid_bottom + below + _TITLE + 6, 240)
    if size[0] * size[1] > MAX_PIXELS or max(size) >= 2**16:
        raise InputError(
            f"{len(panels)} maps of these texts need a picture of {size[0]} × {size[1]} pixels, "
            "which is too large. Choose fewer --layers or --heads, or write an .html file."
        )
    figure.set_size_inches(size[0] / DPI, size[1] / DPI)

    def axes_at(x: float, y: float, wide: float, high: float) -> Axes:
        box = x / size[0], 1 - (y + high) / size[1], wide / size[0], high / size[1]
        return figure.add_axes(box)

    palette, norm = _colours(site, site.weights[view.layers][:, view.heads])
    for index, (layer, head) in enumerate(panels):
        row, column = divmod(index, columns)
        axes = axes_at(x0 + column * across, y0 + row * down, width, height)
        weights = site.weights[layer, head].numpy()
        image = axes.imshow(weights, cmap=palette, norm=norm, interpolation="nearest")
        if head not in site.heads[layer]:
            image.set_visible(False)
            axes.text(0.5, 0.5, "pruned", transform=axes.transAxes, ha="center", color="0.4")
        axes.set_title(f"layer {layer}, head {head}", loc="left", size=_LABEL_POINTS + 1, pad=4)
        leftmost, lowest = label_each or column == 0, label_each or row == rows - 1
        _label(axes, queries if leftmost else [], keys if lowest else [], style)

    bar = axes_at(grid_right + _GAP, y0, 12, min(max(grid_bottom - y0, 120), 240))
    figure.colorbar(image, cax=bar).ax.tick_params(labelsize=_LABEL_POINTS - 1)
    query_title, key_title = AXIS_TITLES[view.site]
    title = _SITE_NAMES[view.site] + ("" if site.softmax else " (no softmax)")
    figure.text(8 / size[0], 1 - 8 / size[1], title, va="top", size=12, weight="bold")
    figure.supylabel(query_title, x=8 / size[0], size=10)
    figure.supxlabel(key_title, y=8 / size[1], size=10)
    return figure


def _bare(pieces: List[str]) -> List[str]:
    """The pieces without the mark that begins a word, which would run into the next label."""
    return [piece.lstrip("▁") or "␣" for piece in pieces]


def _widest(figure: Figure, labels: List[str], style: Dict[str, Any]) -> int:
    renderer = FigureCanvasAgg(figure).get_renderer()
    texts = [figure.text(0, 0, label, **style) for label in set(labels)]
    widest = max(text.get_window_extent(renderer).width for text in texts)
    for text in texts:
        text.remove()
    return math.ceil(widest)


def _columns(heads: int, layers: int, across: int, down: int) -> int:
    """Panels in a row: all of a layer's if they fit, or else as many as best fill a screen."""
    if heads * across <= _WIDEST_ROW and (layers > 1 or heads <= 4):
        return heads
    divisors = [count for count in range(1, heads + 1) if heads % count == 0]
    return min(divisors, key=lambda n: max(n * across / 16, heads * layers / n * down / 9))


def _colours(site: SiteMaps, shown: Tensor) -> Tuple[str, Normalize]:
    largest = 1.0 if site.softmax else float(shown.abs().max()) or 1.0
    if shown.min() < 0:
        return "RdBu_r", Normalize(-largest, largest)
    # On a square-root scale, the thinly spread weights of a long text stay visible.
    return "magma", PowerNorm(0.5, 0, largest)


def _label(axes: Axes, queries: List[str], keys: List[str], style: Dict[str, Any]) -> None:
    axes.set_yticks(range(len(queries)), queries, **style)
    axes.set_xticks(range(len(keys)), keys, rotation=90, **style)
    axes.tick_params(length=2, pad=2, color="0.6")
    axes.spines[:].set_color("0.8")
