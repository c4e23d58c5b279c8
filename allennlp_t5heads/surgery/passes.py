"""Passes over the examples that hold little beside the model's weights."""

import logging
from collections import defaultdict
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.attention.site import HeadRecord, Probe
from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.precision import FLOAT32_BYTES
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import Place

logger = logging.getLogger(__name__)

Moments = Dict[str, Tensor]  # one layer's sums over real tokens, in float64 on the CPU
Sums = Dict[Place, Dict[str, Any]]  # the same in float32, for the layers that a pass measures
# Has a module add to the sums as it runs, through hooks or through the probe that it returns.
Watch = Callable[[EncoderDecoder, Sums], Optional[Probe]]

_ROOM_SHARE = 1 / 8  # of the weights' size, for a pass's sums or a batch's activations
_LEAST_ROOM = 256e6  # bytes, so that a small model is measured in one pass
_REFIT_BYTES = 56  # for each of a layer's products: refitting holds seven matrices in float64
_LEAST_WARNED = 1e9


class Measured:
    """Each layer's moments in turn, as often as they are asked for.

    A layer has a matrix of products [width, width]. Where these do not all fit in the room, none
    is kept, and the layers are measured in groups. The last come first, because the model can
    then do without them: each pass is shorter, and their new weights take the old ones' room.
    """

    def __init__(
        self, checkpoint: Checkpoint, examples: Examples, widths: Mapping[Place, int], watch: Watch
    ) -> None:
        self._checkpoint, self._examples, self._watch = checkpoint, examples, watch
        self._groups = _grouped(widths, _room(checkpoint))
        self._kept = list(self._passes()) if len(self._groups) == 1 else None

    def __iter__(self) -> Iterator[Tuple[Place, Moments]]:
        for sums in self._kept or self._passes():
            for place, own in sums.items():
                yield place, {name: finite(total, self._checkpoint) for name, total in own.items()}
            if not self._kept:
                sums.clear()

    def _passes(self) -> Iterator[Sums]:
        module, count = self._examples.load(self._checkpoint), len(self._groups)
        _end_at(module, self._groups[0][0])
        for number, group in enumerate(self._groups, start=1):
            sums: Sums = {place: defaultdict(float) for place in group}
            probe = self._watch(module, sums)
            description = f"Measuring, {number} of {count}" if count > 1 else "Measuring"
            with torch.no_grad():
                for batch in self._examples.batches(description):
                    batch.decode(module, probe)
            _end_at(module, self._groups[number][0] if number < count else ("encoder", -1))
            yield sums


def _room(checkpoint: Checkpoint) -> float:
    return max(_ROOM_SHARE * FLOAT32_BYTES * checkpoint.num_parameters, _LEAST_ROOM)


def _grouped(widths: Mapping[Place, int], room: float) -> List[List[Place]]:
    """From the last block to the first."""
    groups: List[List[Place]] = []
    left = -1.0
    for place in sorted(widths, key=lambda place: (place[0] != "encoder", place[1]), reverse=True):
        size = FLOAT32_BYTES * widths[place] ** 2
        if size > left:
            groups.append([])
            left = room
        groups[-1].append(place)
        left -= size
    return groups


def _end_at(module: EncoderDecoder, place: Place) -> None:
    site, layer = place
    if site == "encoder":
        del module.encoder.blocks[layer + 1 :]
    del module.decoder.blocks[0 if site == "encoder" else layer + 1 :]


def warn_if_too_wide(checkpoint: Checkpoint, what: str, width: int) -> None:
    """One layer's moments cannot be divided, and grow with the square of its width."""
    needed, weights = _REFIT_BYTES * width**2, FLOAT32_BYTES * checkpoint.num_parameters
    if needed > max(weights / 4, _LEAST_WARNED):
        logger.warning(
            f"Refitting one {what} of {checkpoint.name}, which is {width:,} wide, takes about "
            f"{needed / 1e9:.1f} GB of main memory beside the {weights / 1e9:.1f} GB of weights. "
            "If this machine has less, stop now: fewer pairs or smaller batches do not help."
        )


def output_gradients(
    checkpoint: Checkpoint, examples: Examples, description: str
) -> Iterator[Tuple[HeadRecord, Tensor]]:
    """For each batch and attention: its record, and the summed loss's gradient at `joined`."""
    module, geometry = examples.load(checkpoint), checkpoint.geometry
    records: List[HeadRecord] = []

    def keep(record: HeadRecord) -> None:
        record.joined.requires_grad_()  # The weights are frozen, so a gradient starts from here.
        records.append(record)

    # About what autograd keeps of one token, in all the layers of a stack.
    heads = geometry.num_attention_heads * max(geometry.attention_head_size, geometry.value_size)
    floats = (3 if geometry.gated_feedforward else 1) * geometry.feedforward_size + 16 * heads
    floats *= max(geometry.num_encoder_layers, geometry.num_decoder_layers)
    for batch in examples.batches(description, _room(checkpoint) / (FLOAT32_BYTES * floats)):
        with torch.enable_grad():
            loss = batch.loss(module, keep)
        yield from zip(records, torch.autograd.grad(loss, [each.joined for each in records]))
        records.clear()


def finite(measured: Tensor, checkpoint: Checkpoint) -> Tensor:
    """A checked measurement, in float64 on the CPU."""
    if not measured.isfinite().all():
        raise InputError(f"{checkpoint.name} computes numbers that are not finite on this data.")
    return measured.cpu().double()
