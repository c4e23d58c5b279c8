"""What an attention is told about the pass that it runs in, and what it tells a probe."""

from dataclasses import dataclass
from functools import cached_property
from typing import Callable, List, Optional

from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.layers.layout import Layout


class HeadRecord:
    """What one attention's heads did, as a probe sees it."""

    def __init__(
        self,
        site: "Site",
        layer: int,
        heads: List[int],
        softmax: bool,
        values: Tensor,
        outputs: Tensor,
        weights: Callable[[], Tensor],
    ) -> None:
        self.site = site.name  # "encoder", "decoder" or "cross"
        self.layer = layer
        self.heads = heads  # their numbers before any pruning
        self.softmax = softmax
        self.queries = site.queries
        self.values = values  # [key tokens, H, dv]
        self.outputs = outputs  # [query tokens, H, dv], before any gate
        self._weights = weights

    @cached_property
    def weights(self) -> Tensor:
        """[B, H, queries, keys], before dropout."""
        return self._weights()


Probe = Callable[[HeadRecord], Optional[Tensor]]


@dataclass
class Site:
    """What the attentions at one site of a stack share during one pass."""

    name: str
    queries: Layout
    keys: Layout
    span: Span
    cache: Optional[Cache] = None
    probe: Optional[Probe] = None
    head_mask: Optional[Tensor] = None

    @property
    def is_cross(self) -> bool:
        return self.name == "cross"
