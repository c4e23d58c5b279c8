"""Attention maps as one HTML file that needs nothing else."""

import base64
import json
from pathlib import Path
from string import Template
from typing import Any, Dict, Optional, Sequence

from allennlp_t5heads.analysis.attention_maps import AXIS_TITLES, AttentionMaps, SiteMaps
from allennlp_t5heads.errors import InputError

ASSETS = Path(__file__).with_name("assets")
MAX_WEIGHTS = 50_000_000  # a file of 133 MB
_LARGEST_INT16 = 32767


def attention_page(
    maps: AttentionMaps,
    site: str = "cross",
    layers: Optional[Sequence[int]] = None,
    heads: Optional[Sequence[int]] = None,
    model_name: str = "",
) -> str:
    """A page that holds every site, layer and head, and opens on the ones chosen."""
    view = maps.view(site, layers, heads)
    count = sum(
        sum(map(len, each.heads)) * len(each.queries) * len(each.keys)
        for each in maps.sites.values()
    )
    if count > MAX_WEIGHTS:
        raise InputError(
            f"These texts give {count:,} weights, and a page holds at most {MAX_WEIGHTS:,}. "
            "Shorten them, or draw a .png of chosen layers."
        )
    data = {
        "model": model_name,
        "source": maps.source,
        "target": maps.target,
        "unknown": maps.unknown,
        "headCount": maps.cross.weights.size(1),
        "opening": {"site": view.site, "layer": view.layers[0], "heads": heads or []},
        "sites": {
            name: {
                "queries": site_maps.queries,
                "keys": site_maps.keys,
                "queryTitle": AXIS_TITLES[name][0],
                "keyTitle": AXIS_TITLES[name][1],
                "softmax": site_maps.softmax,
                "layers": [_pack(site_maps, layer) for layer in range(len(site_maps.heads))],
            }
            for name, site_maps in maps.sites.items()
        },
    }
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=_asset("page.js"),
        # With no "<" in it, no text can end the script element that carries the data.
        data=json.dumps(data).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def _pack(site: SiteMaps, layer: int) -> Dict[str, Any]:
    """A layer as 16-bit multiples of `step`. A weight of `scale` is drawn at full strength."""
    weights = site.weights[layer, site.heads[layer]]  # [kept heads, queries, keys]
    scale = 1.0 if site.softmax else float(weights.abs().max()) or 1.0
    step = scale / _LARGEST_INT16
    multiples = base64.b64encode((weights / step).round().numpy().astype("<i2").tobytes())
    return {"heads": site.heads[layer], "base64": multiples.decode(), "step": step, "scale": scale}
