"""The log-probability of each of many labels, for sources that are encoded only once."""

from typing import Dict, List, NamedTuple, Tuple

import torch
from torch import Tensor

from allennlp_t5heads.attention.site import Site
from allennlp_t5heads.attention.span import Span
from allennlp_t5heads.layers.batches import IdLists, Tokens, by_length
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.modules.stack import StackOutput

_TREE_LABELS = 64  # in one pass, as attention grows with the square of a tree's nodes
_PASS_TOKENS = 2048
_CHUNK_LOGITS = 1 << 23


class _Tree(NamedTuple):
    """Labels as one sequence of decoder inputs, in which a shared beginning comes once."""

    inputs: Tensor  # [nodes]
    depths: Tensor  # [nodes]
    ancestry: Tensor  # [nodes, nodes]: whether the second is on the way to the first
    steps: Tensor  # [3, the labels' tokens]: the node before each, the token, and its label

    @classmethod
    def of(cls, labels: IdLists, start: int, device: torch.device) -> "_Tree":
        nodes: Dict[Tuple[int, ...], int] = {}
        steps = [
            (nodes.setdefault((start, *label[:depth]), len(nodes)), token, number)
            for number, label in enumerate(labels)
            for depth, token in enumerate(label)
        ]
        ancestry = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
        for path, node in nodes.items():
            ancestry[node, [nodes[path[: depth + 1]] for depth in range(len(path))]] = True
        inputs, depths = torch.tensor([(path[-1], len(path) - 1) for path in nodes]).t()
        parts = inputs, depths, ancestry, torch.tensor(steps).t()
        return cls(*(part.to(device) for part in parts))


@torch.no_grad()
def label_log_probs(
    module: EncoderDecoder, sources: IdLists, labels: IdLists, batch_size: int
) -> Tensor:
    """Shape: [sources, labels], on the CPU. Each label's ids include the end token."""
    order = sorted(range(len(labels)), key=lambda label: list(labels[label]))
    groups = [order[start : start + _TREE_LABELS] for start in range(0, len(order), _TREE_LABELS)]
    start, device = module.geometry.decoder_start_token_id, module.device
    trees = [_Tree.of([labels[label] for label in group], start, device) for group in groups]
    batch_size = min(batch_size, max(1, _PASS_TOKENS // max(len(tree.inputs) for tree in trees)))
    result = torch.zeros(len(sources), len(labels), dtype=torch.float64)
    for rows in by_length([len(source) for source in sources], batch_size):
        encoded = module.encode(*Tokens.padded([sources[row] for row in rows], device))
        columns: List[Tensor] = [_score(module, encoded, tree) for tree in trees]
        result[torch.tensor(rows).unsqueeze(1), order] = torch.cat(columns, dim=1)
    return result


def _score(module: EncoderDecoder, source: StackOutput, tree: _Tree) -> Tensor:
    sentences = len(source.layout.mask)
    layout = Layout(tree.inputs.new_ones(sentences, len(tree.inputs)), is_full=True)
    depths = tree.depths.view(1, 1, -1, 1)
    own_span = Span(depths, depths.transpose(2, 3), tree.ancestry.expand(sentences, 1, -1, -1))
    cross_span = Span(depths, source.layout.positions, source.layout.mask[:, None, None])
    hidden = module.decoder(
        module.token_embeddings(tree.inputs.repeat(sentences)),
        Site("decoder", layout, layout, own_span),
        Site("cross", layout, source.layout, cross_span),
        source.hidden,
    ).hidden  # Shape: [sentences · nodes, D]
    nodes, tokens, labels = tree.steps
    used, places = tokens.unique(return_inverse=True)
    chunks = hidden.split(max(1, _CHUNK_LOGITS // module.geometry.vocab_size))
    log_probs = torch.cat([module.logits(rows).log_softmax(1)[:, used] for rows in chunks])
    # Shape: [sentences, the labels' tokens]
    picked = layout.pad(log_probs)[:, nodes, places].cpu().double()
    return picked.new_zeros(sentences, int(labels[-1]) + 1).index_add_(1, labels.cpu(), picked)
