"""Exposure bias: how much worse the gold tokens score after the model's own history."""

from dataclasses import dataclass
from typing import List, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.analysis.running import batches, evaluating
from allennlp_t5heads.decoding.jobs import Request
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.decoding.scheduler import Scheduler
from allennlp_t5heads.layers.batches import IdLists, Tokens
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

LOGIT_ROWS = 128  # Tokens scored at a time. Their logits take 128 MB at mT5's vocabulary size


@dataclass(frozen=True)
class Comparison:
    """Means over some gold tokens. Both gaps are positive when free running is the worse."""

    tokens: int
    teacher_forced_accuracy: float
    free_running_accuracy: float
    accuracy_gap: float
    teacher_forced_nll: float
    free_running_nll: float
    nll_gap: float

    @classmethod
    def from_sums(cls, sums: Tensor) -> "Comparison":
        """From the count of tokens, then right answers and NLL when forced and when free."""
        forced, forced_nll, free, free_nll = (sums[1:] / sums[0]).tolist()
        return cls(
            int(sums[0]), forced, free, forced - free, forced_nll, free_nll, free_nll - forced_nll
        )


@dataclass(frozen=True)
class Exposure:
    pairs: int
    overall: Comparison
    by_position: List[Comparison]


def exposure_bias(
    module: EncoderDecoder, sources: IdLists, targets: IdLists, batch_size: int = 32
) -> Exposure:
    """Score each gold target after its own tokens, and after the model's greedy ones."""
    # Shape: [positions, the five sums of Comparison.from_sums]
    sums = torch.zeros(max(map(len, targets), default=0), 5, dtype=torch.float64)
    with evaluating(module):
        for source, target in batches(module, sources, targets, batch_size):
            own_tokens = _free_run(module, source, target.ids.size(1))
            per_token = _compare(module, source, target, own_tokens).cpu().double()
            positions = target.mask.cpu().nonzero()[:, 1]
            sums.index_add_(0, positions, per_token)
    by_position = [Comparison.from_sums(row) for row in sums]
    return Exposure(len(sources), Comparison.from_sums(sums.sum(0)), by_position)


def _free_run(module: EncoderDecoder, source: Tokens, steps: int) -> Tensor:
    """The likeliest tokens [B, steps], among which the end token is one like any other."""
    options = SearchOptions(beam_size=1, max_steps=steps)
    requests = [Request(ids, options, stops_at_end=False) for ids in source.unpadded()]
    found = Scheduler(module, slots=len(requests)).run(requests)
    return source.ids.new_tensor([output.tokens for (output,) in found])


def _compare(module: EncoderDecoder, source: Tokens, target: Tokens, own_tokens: Tensor) -> Tensor:
    """For each gold token, the five terms of `Comparison.from_sums`."""
    encoded = module.encode(*source)
    gold = target.ids[target.mask]
    columns = [torch.ones_like(gold, dtype=torch.float32)]
    for history in target.ids, own_tokens:
        decoded = module.decode(module.shift_right(history), target.mask, encoded)
        columns.extend(_score(module, decoded.hidden, gold))
    return torch.stack(columns, dim=1)


def _score(module: EncoderDecoder, hidden: Tensor, gold: Tensor) -> Tuple[Tensor, Tensor]:
    """For each token, whether it is the likeliest, and its negative log-likelihood."""
    right, nll = [], []
    for rows, labels in zip(hidden.split(LOGIT_ROWS), gold.split(LOGIT_ROWS)):
        logits = module.logits(rows).float()
        right.append(logits.argmax(-1) == labels)
        nll.append(F.cross_entropy(logits, labels, reduction="none"))
    return torch.cat(right).float(), torch.cat(nll)
