"""What the analyses share: running a module on lists of token ids without disturbing it."""

from contextlib import contextmanager
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from allennlp_t5heads.decoding.searcher import padded
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.t5_module import T5HeadsModule

IdLists = Sequence[Sequence[int]]


class Batch(NamedTuple):
    source_ids: Tensor
    source_mask: Tensor
    labels: Tensor
    label_mask: Tensor


@contextmanager
def evaluating(module: T5HeadsModule) -> Iterator[None]:
    """No dropout and no gradients; a module in the middle of training is left as it was."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def make_batch(module: T5HeadsModule, sources: IdLists, targets: IdLists) -> Batch:
    device = next(module.parameters()).device
    return Batch(*padded(sources, device), *padded(targets, device))


def batches(
    module: T5HeadsModule, sources: IdLists, targets: IdLists, batch_size: int
) -> Iterator[Batch]:
    """Batches of pairs with similar target lengths, with a progress bar on a terminal."""
    if not sources or len(sources) != len(targets):
        raise InputError(
            f"Got {len(sources)} sources and {len(targets)} targets. "
            "Give at least one source, and one target for each."
        )
    order = sorted(range(len(targets)), key=lambda pair: len(targets[pair]), reverse=True)
    for start in tqdm(range(0, len(order), batch_size), unit="batch", leave=False, disable=None):
        chosen = order[start : start + batch_size]
        yield make_batch(module, [sources[i] for i in chosen], [targets[i] for i in chosen])
