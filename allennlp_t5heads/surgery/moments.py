"""What surgery measures on a model's activations. Only sums are kept, never the activations."""

from collections import defaultdict
from typing import Any, Dict, Iterator, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import Place, attentions_of

# One attention's sums over real tokens, in float64 on the CPU:
#   "tokens"        []                how many queries there were
#   "outputs"       [H · dv, H · dv]  products of what the output projection reads
#   "queries"       [H, dk, dk]       products of the queries, if asked for
#   "keys"          [H, dk, dk]       products of the keys, if asked for
#   "normed values" [2, H]            in a gated attention, their means and mean squares
Moments = Dict[str, Tensor]

_LEAST_TOKENS = 4  # for each of a head's dimensions


@torch.no_grad()
def measure_moments(
    checkpoint: Checkpoint, examples: Examples, with_energies: bool = False
) -> Dict[Place, Moments]:
    _require_enough(checkpoint, examples)
    module = examples.load(checkpoint)
    outputs, values = _record_inputs(module, "output"), _record_inputs(module, "value_norm")
    queries, keys = (_record_outputs(module, p) if with_energies else {} for p in ("query", "key"))
    attentions = attentions_of(module)
    sums: Dict[Place, Dict[str, Any]] = {place: defaultdict(float) for place in attentions}
    for batch in examples.batches("Measuring"):
        batch.decode(module)
        for place, attention in attentions.items():
            total, heads = sums[place], attention.num_attention_heads
            total["tokens"] += torch.tensor(len(outputs[place]))
            total["outputs"] += outputs[place].t() @ outputs[place]
            if place in queries:
                total["queries"] += products_by_head(queries[place], heads)
            if place in keys:
                # A softmax cannot see what all the keys of a sentence have in common.
                layout = batch.key_layout(place[0])
                rows = _centred(keys[place], layout) if attention.softmax else keys[place]
                total["keys"] += products_by_head(rows, heads)
            if place in values:
                normed = F.layer_norm(values[place], values[place].shape[1:])
                powers = torch.stack([normed, normed.square()]).unflatten(2, (heads, -1))
                total["normed values"] += powers.mean(3).sum(1)
    return {
        place: {name: finite(tensor, checkpoint) for name, tensor in total.items()}
        for place, total in sums.items()
    }


def output_gradients(
    checkpoint: Checkpoint, examples: Examples, description: str
) -> Iterator[Tuple[Place, Layout, Tensor, Tensor]]:
    """For each batch and attention: the heads' outputs and the summed loss's gradient at them.

    Both are [tokens, H · dv].
    """
    module = examples.load(checkpoint)
    outputs = _record_inputs(module, "output")
    for batch in examples.batches(description):
        with torch.enable_grad():
            gradients = torch.autograd.grad(batch.loss(module), list(outputs.values()))
        for (place, rows), gradient in zip(outputs.items(), gradients):
            yield place, batch.query_layout(place[0]), rows.detach(), gradient


def products_by_head(rows: Tensor, heads: int) -> Tensor:
    """From [tokens, H · size] to the summed outer products of each head, [H, size, size]."""
    by_head = rows.unflatten(1, (heads, -1)).transpose(0, 1)
    return by_head.mT @ by_head


def finite(measured: Tensor, checkpoint: Checkpoint) -> Tensor:
    """A checked measurement, in float64 on the CPU."""
    measured = measured.cpu().double()
    if not measured.isfinite().all():
        raise InputError(f"{checkpoint.name} computes numbers that are not finite on this data.")
    return measured


def _require_enough(checkpoint: Checkpoint, examples: Examples) -> None:
    size = max(checkpoint.geometry.attention_head_size, checkpoint.geometry.value_size)
    for side, id_lists in zip(("source", "target"), zip(*examples.pairs)):
        tokens = sum(map(len, id_lists))
        if tokens < _LEAST_TOKENS * size:
            raise InputError(
                f"Too little data: the {len(examples)} pair(s) to calibrate on have {tokens} "
                f"{side} tokens, and heads of size {size} need at least {_LEAST_TOKENS * size}. "
                "Give more pairs, best a few hundred, and raise --max-pairs if it limits them."
            )


def _centred(rows: Tensor, layout: Layout) -> Tensor:
    """Rows [tokens, width], less the mean of their own sentence."""
    padded = layout.pad(rows)  # Shape: [B, n, width]
    means = padded.sum(1, keepdim=True) / layout.mask.sum(1).view(-1, 1, 1)
    return layout.pack(padded - means)


def _record_inputs(module: EncoderDecoder, part: str) -> Dict[Place, Tensor]:
    """A dict that holds what each attention's `part` read in the latest pass."""
    latest: Dict[Place, Tensor] = {}
    places = _places_of(module, part)

    def keep(layer: nn.Module, inputs: Tuple[Tensor]) -> None:
        # The weights are frozen, so a gradient has to start from here.
        latest[places[layer]] = inputs[0].requires_grad_() if torch.is_grad_enabled() else inputs[0]

    for layer in places:
        layer.register_forward_pre_hook(keep)
    return latest


def _record_outputs(module: EncoderDecoder, part: str) -> Dict[Place, Tensor]:
    """A dict that holds what each attention's `part` returned in the latest pass."""
    latest: Dict[Place, Tensor] = {}
    places = _places_of(module, part)
    for layer in places:
        layer.register_forward_hook(lambda layer, _, rows: latest.update({places[layer]: rows}))
    return latest


def _places_of(module: EncoderDecoder, part: str) -> Dict[nn.Module, Place]:
    attentions = attentions_of(module).items()
    return {getattr(one, part): place for place, one in attentions if hasattr(one, part)}
