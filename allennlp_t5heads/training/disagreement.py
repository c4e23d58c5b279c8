"""Disagreement regularisation (Li et al., 2018), in the forms linear in the number of heads."""

from typing import Any, Callable, Dict, List, Optional

import torch
from allennlp.common import FromParams
from torch import Tensor

from allennlp_t5heads.attention.site import HeadRecord, Probe
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.geometry import SITES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

_SHORTEST_NORM = 1e-6


class _NegativeMeanCosine(torch.autograd.Function):
    """−‖mean over heads of unit vectors‖², from [tokens, H, size]. By hand, for fewer passes."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(heads, dim=2, keepdim=True)
        inverses = norms.clamp(min=_SHORTEST_NORM).reciprocal_()
        mean = (heads * inverses).sum(1, keepdim=True).div_(heads.size(1))
        ctx.save_for_backward(heads, inverses, mean, norms > _SHORTEST_NORM)
        return -mean.square().sum((1, 2))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        heads, inverses, mean, is_normalised = ctx.saved_tensors
        grad_heads = heads * mean
        along_head = grad_heads.sum(2, keepdim=True).mul_(inverses.square() * is_normalised)
        torch.addcmul(mean, heads, along_head, value=-1, out=grad_heads)
        return grad_heads.mul_(inverses * (grad.view(-1, 1, 1) * (-2 / heads.size(1))))


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _subspace(record: HeadRecord) -> Tensor:
    return _NegativeMeanCosine.apply(_wide(record.values))


def _position(record: HeadRecord) -> Tensor:
    return -record.queries.pack(_wide(record.weights).mean(1).square().sum(2))


def _output(record: HeadRecord) -> Tensor:
    return _NegativeMeanCosine.apply(_wide(record.outputs))


# Each gives one value for each real token: at most 0, and higher when the heads differ more.
TERMS: Dict[str, Callable[[HeadRecord], Tensor]] = {
    "subspace": _subspace,
    "position": _position,
    "output": _output,
}


class Disagreement(FromParams):
    """The mean over layers, tokens and `sites`, summed over `terms`. The loss subtracts it."""

    def __init__(
        self,
        terms: Optional[List[str]] = None,
        sites: Optional[List[str]] = None,
        weight: float = 1.0,
    ) -> None:
        self.terms = _chosen("terms", ["output"] if terms is None else terms, list(TERMS))
        self.sites = _chosen("sites", list(SITES) if sites is None else sites, list(SITES))
        self.weight = weight

    def check_suits(self, module: EncoderDecoder) -> None:
        for site, stack in (("encoder", module.encoder), ("decoder", module.decoder)):
            has_softmax = stack.blocks[0].self_attention.softmax
            if "position" in self.terms and site in self.sites and not has_softmax:
                raise InputError(
                    f"The position term needs a softmax, and module.{site}_attention has none. "
                    f'Remove "position" from disagreement.terms or "{site}" from '
                    "disagreement.sites."
                )

    def probe(self, module: EncoderDecoder, source_tokens: float, target_tokens: float) -> Probe:
        """A probe whose results add up to the whole term, for a batch with this many tokens."""

        def share(record: HeadRecord) -> Optional[Tensor]:
            if record.site not in self.sites:
                return None
            stack = module.encoder if record.site == "encoder" else module.decoder
            sums = []
            for term in self.terms:
                over_source = record.site == "encoder" or (record.site, term) == _OVER_SOURCE_KEYS
                tokens = source_tokens if over_source else target_tokens
                count = tokens * len(stack.blocks) * len(self.sites)
                sums.append(TERMS[term](record).sum() / count)
            return sum(sums[1:], sums[0])

        return share


_OVER_SOURCE_KEYS = ("cross", "subspace")


def _chosen(key: str, names: List[str], known: List[str]) -> List[str]:
    if not names or not set(names) <= set(known):
        raise InputError(f"disagreement.{key} is {names}, but must list some of {known}.")
    return list(dict.fromkeys(names))
