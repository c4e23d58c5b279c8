"""Log-probabilities from the training loss, which shares no step with a search."""

import torch

from allennlp_t5heads.layers.batches import Tokens


@torch.no_grad()
def score_ids(predictor, sources, targets):
    sides = (Tokens.padded(side, predictor.model.t5.device) for side in (sources, targets))
    return (-predictor.model.losses(*sides).surprisals.double().sum(1)).tolist()
