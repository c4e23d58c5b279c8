"""The part of a model's attention that a picture shows, or that a page opens on."""

from typing import List, NamedTuple, Optional, Sequence

from allennlp_t5heads.analysis.attention_maps import AttentionMaps
from allennlp_t5heads.errors import InputError


class View(NamedTuple):
    site: str
    layers: List[int]
    heads: List[int]


def choose_view(
    maps: AttentionMaps,
    site: str,
    layers: Optional[Sequence[int]],
    heads: Optional[Sequence[int]],
) -> View:
    """Check a choice against the model. The defaults are the last layer and every head."""
    if site not in maps.sites:
        raise InputError(f"There is no site {site!r}. Choose from {', '.join(maps.sites)}.")
    layer_count, head_count = maps.sites[site].weights.shape[:2]
    view = View(site, list(layers or [layer_count - 1]), list(heads or range(head_count)))
    for name, chosen, count in (
        ("layer", view.layers, layer_count),
        ("head", view.heads, head_count),
    ):
        for number in chosen:
            if not 0 <= number < count:
                raise InputError(
                    f"The {site} attention has no {name} {number}. "
                    f"Choose {name}s from 0 to {count - 1}."
                )
    return view
