"""How much each head matters to the loss."""

from collections import defaultdict
from typing import Any, Dict

from allennlp_t5heads.checkpoints import Checkpoint
from allennlp_t5heads.surgery.examples import Examples
from allennlp_t5heads.surgery.heads import Head, Place, heads_by_place
from allennlp_t5heads.surgery.moments import finite, output_gradients


def rank_heads(checkpoint: Checkpoint, examples: Examples) -> Dict[Head, float]:
    """Each head's importance, the most important first.

    Imagine a gate of 1 on the head's output, one gate for each example. The importance is the sum
    over the examples of the squared gradient of their loss with respect to that gate.
    """
    heads = heads_by_place(checkpoint.geometry)
    sums: Dict[Place, Any] = defaultdict(float)
    for place, layout, outputs, gradient in output_gradients(checkpoint, examples, "Ranking"):
        by_token = (outputs * gradient).unflatten(1, (len(heads[place]), -1)).sum(2)
        by_example = layout.pad(by_token).sum(1)  # Shape: [B, H]
        sums[place] += by_example.square().sum(0)
    importances = [
        (Head(*place, head), importance)
        for place in heads
        for head, importance in zip(heads[place], finite(sums[place], checkpoint).tolist())
    ]
    return dict(sorted(importances, key=lambda entry: -entry[1]))
