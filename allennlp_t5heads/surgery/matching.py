"""Adjusting smaller queries and keys until each head's attention weights match its old ones.

The least squared error in the energies is a poor aim for a head that attends sharply: most of
its energies belong to keys that get no weight anyway. So a few steps of Adagrad lower the
divergence between the two sets of weights. Each attention is fitted alone, to its own old weights.
"""

from itertools import islice
from typing import Dict

import torch
from torch import Tensor

from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.surgery.examples import Examples, progress
from allennlp_t5heads.surgery.heads import Place, attentions_of

_STEP_PAIRS = 8
_LEAST_STEPS = 32
_RATE = 0.06
_LEAST_WEIGHT = 1e-30


@torch.no_grad()
def match_weights(
    checkpoint: Checkpoint, examples: Examples, starts: Dict[Place, Tensor], size: int
) -> Dict[Place, Tensor]:
    """Query and key maps [2, H, size, dk], from the first rows of `starts` [2, H, dk, dk]."""
    module = examples.load(checkpoint)
    attentions = attentions_of(module)
    fits = {place: _Fit(start.to(examples.device), size) for place, start in starts.items()}
    fitted = {place: fit for place, fit in fits.items() if attentions[place].softmax}

    def probe(record: HeadRecord) -> None:
        if (record.site, record.layer) in fitted:
            fitted[record.site, record.layer].compare(record)

    steps = max(_LEAST_STEPS, len(examples) // _STEP_PAIRS)
    for group in progress(islice(examples.groups(_STEP_PAIRS), steps), "Matching", steps):
        for batch in group.batches():
            batch.decode(module, probe)
        for fit in fitted.values():
            fit.step()
    return {place: fit.maps().cpu() for place, fit in fits.items()}


class _Fit:
    """One attention's maps, as mixtures of the rows that they start from."""

    def __init__(self, start: Tensor, size: int) -> None:
        self.start = start
        first_rows = torch.eye(size, start.size(2), device=start.device)
        self.mixtures = first_rows.repeat(*start.shape[:2], 1, 1).requires_grad_()
        self.squared_gradients = torch.zeros_like(self.mixtures)
        self.divergences, self.tokens = start.new_zeros(start.size(1)), 0

    def maps(self) -> Tensor:
        return self.mixtures @ self.start

    def compare(self, record: HeadRecord) -> None:
        """Add the gradient of the divergence on one batch."""
        wanted = record.weights  # Shape: [B, H, queries, keys]
        queries = record.queries.pad(record.projected[0]).transpose(1, 2)
        with torch.enable_grad():
            query_maps, key_maps = self.maps()
            # Both maps act on the queries, which serves keys from a table as well.
            weights = record.weigh(queries @ (query_maps.mT @ key_maps))
            log_ratios = wanted.clamp(min=_LEAST_WEIGHT).log() - (weights + _LEAST_WEIGHT).log()
            # Shape: [tokens, H]
            divergences = record.queries.pack((wanted * log_ratios).sum(3).transpose(1, 2))
            divergences.sum().backward()
        self.divergences += divergences.sum(0)
        self.tokens += len(divergences)

    def step(self) -> None:
        gradient, self.mixtures.grad = self.mixtures.grad, None
        assert gradient is not None
        self.squared_gradients += gradient.square()
        # A head that is almost right takes small steps, and one that is exact stays so.
        reach = (self.divergences / self.tokens).clamp(0, 1).sqrt().view(-1, 1, 1)
        self.mixtures -= _RATE * reach * gradient / (self.squared_gradients.sqrt() + 1e-8)
        self.divergences, self.tokens = torch.zeros_like(self.divergences), 0
