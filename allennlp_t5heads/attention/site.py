"""What an attention is told about the pass that it runs in, and what it tells a probe."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Callable, List, Optional, Tuple

from torch import Tensor

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.layers.layout import Layout


@dataclass
class HeadRecord:
    """What one attention's heads did. A probe, which gets these, is the one way to watch them."""

    site: str  # "encoder", "decoder" or "cross"
    layer: int
    heads: List[int]  # their numbers before any pruning
    softmax: bool
    queries: Layout
    keys: Layout
    projected: Tuple[Any, ...]  # queries, keys and values [tokens, H, size]; None where it has none
    values: Tensor  # [key tokens, H, dv], after a gated attention's norm
    outputs: Tensor  # [query tokens, H, dv], before any gate
    joined: Tensor  # [query tokens, H · dv], which the output projection is about to read
    weigh: Callable[..., Tensor]  # gives `weights`, or those of other queries [B, H, queries, dk]

    @cached_property
    def weights(self) -> Tensor:
        """[B, H, queries, keys], before dropout."""
        return self.weigh()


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
