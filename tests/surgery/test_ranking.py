import pytest
import torch
import torch.nn.functional as F

from allennlp_t5heads import Examples, prune_heads, rank_heads, read_checkpoint
from allennlp_t5heads.analysis.plots import importance_figure
from allennlp_t5heads.surgery.heads import attentions_of
from support.surgery import rows_of, silenced, variant
from support.texts import PAIRS


@torch.no_grad()
def finite_differences(checkpoint, head, step=1e-6):
    """The summed squares of each pair's change in loss as the head's output is scaled."""
    (batch,) = Examples(checkpoint, PAIRS[:5]).batches()
    losses = []
    for gate in (1 + step, 1 - step):
        module = checkpoint.build().double().eval()
        attention = attentions_of(module)[head.site, head.layer]
        attention.output.weight[:, rows_of(attention, head.head)] *= gate
        decoded = batch.decode(module)
        labels = decoded.layout.pack(batch.target.ids)
        by_token = F.cross_entropy(module.logits(decoded.hidden), labels, reduction="none")
        losses.append(decoded.layout.pad(by_token).sum(1))
    return float(((losses[0] - losses[1]) / (2 * step)).square().sum())


@pytest.mark.parametrize("kind", ["pruned", "gated"])
def test_importance_agrees_with_finite_differences_at_any_batch_size(kind, tiny_checkpoint):
    checkpoint = read_checkpoint(tiny_checkpoint)
    if kind == "gated":
        checkpoint = variant(tiny_checkpoint, "fnet rposnet")
    else:
        heads = [("encoder", 0, 0), ("cross", 1, 1)]
        checkpoint = prune_heads(checkpoint, Examples(checkpoint, PAIRS), heads=heads)
    rankings = [
        rank_heads(checkpoint, Examples(checkpoint, PAIRS[:5], batch_size=size))
        for size in (1, 2, 16)
    ]
    expected = {head: finite_differences(checkpoint, head) for head in rankings[0]}

    assert len(expected) == {"pruned": 16, "gated": 20}[kind]
    for ranking in rankings:
        assert ranking == pytest.approx(expected, rel=2e-3)
        assert list(ranking.values()) == sorted(ranking.values(), reverse=True)


def test_a_silent_head_ranks_last_and_the_plot_shows_heads_under_their_numbers(tiny_checkpoint):
    checkpoint = silenced(read_checkpoint(tiny_checkpoint), [("decoder", 1, 2)])
    examples = Examples(checkpoint, PAIRS)
    pruned = prune_heads(checkpoint, examples, heads=[("cross", 0, 1)])
    ranking = rank_heads(pruned, examples)
    assert list(ranking.items())[-1] == (("decoder", 1, 2), 0)

    cross = importance_figure(ranking, pruned.geometry).axes[2]
    grid = cross.images[0].get_array()
    assert cross.get_title() == "cross"
    assert grid.mask.tolist() == [[False, True, False], [False, False, False]]
    assert grid[0, 2] == ranking["cross", 0, 2]
