"""Running a module on pairs of token ids, as every analysis does."""

from contextlib import contextmanager
from typing import Iterator, Tuple

import torch
from tqdm import tqdm

from allennlp_t5heads.attention.site import Probe
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import IdLists, Tokens, by_length
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder


@contextmanager
def evaluating(module: EncoderDecoder) -> Iterator[None]:
    """Turn off dropout and gradients, and afterwards restore the module's mode."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def batches(
    module: EncoderDecoder, sources: IdLists, targets: IdLists, batch_size: int
) -> Iterator[Tuple[Tokens, Tokens]]:
    """Padded sources and targets on the module's device, with a progress bar on a terminal."""
    if not sources or len(sources) != len(targets):
        raise InputError(
            f"Got {len(sources)} sources and {len(targets)} targets. "
            "Give at least one source, and one target for each."
        )
    groups = by_length([len(s) + len(t) for s, t in zip(sources, targets)], batch_size)
    for rows in tqdm(groups, unit="batch", leave=False, disable=None):
        yield (
            Tokens.padded([sources[row] for row in rows], module.device),
            Tokens.padded([targets[row] for row in rows], module.device),
        )


def probe_pairs(
    module: EncoderDecoder, sources: IdLists, targets: IdLists, batch_size: int, probe: Probe
) -> None:
    """Show `probe` every attention of a teacher-forced pass over each batch."""
    with evaluating(module):
        for source, target in batches(module, sources, targets, batch_size):
            encoded = module.encode(*source, probe=probe)
            module.decode(module.shift_right(target.ids), target.mask, encoded, probe=probe)
