"""Surgery on a model whose moments and activations do not fit beside it."""

import pytest
import torch

from allennlp_t5heads import Examples, prune_heads, rank_heads, read_checkpoint, resize_heads
from allennlp_t5heads.layers.lazy import LazyTensor, LazyWeights
from allennlp_t5heads.surgery import passes, pruning, resize_layers
from allennlp_t5heads.surgery.examples import Batch
from support.texts import PAIRS

OPERATIONS = {
    "heads": lambda *given: prune_heads(*given, heads=[("encoder", 1, 0), ("decoder", 0, 2)]),
    "head size": lambda *given: resize_heads(*given, 9, 5),
    "neurons": lambda *given: resize_layers(*given, feedforward_size=20),
}


@pytest.fixture(scope="module")
def flan(tiny_checkpoint):
    return read_checkpoint(tiny_checkpoint)


@pytest.fixture
def passes_made(monkeypatch):
    """For each batch that is run: its rows, and the blocks that each stack still has."""
    made, decode = [], Batch.decode

    def noting(batch, module, *more):
        made.append((len(batch.source.ids), len(module.encoder.blocks), len(module.decoder.blocks)))
        return decode(batch, module, *more)

    monkeypatch.setattr(Batch, "decode", noting)
    return made


@pytest.mark.parametrize(
    "name, depths",
    [
        ("heads", [(2, 1), (2, 0)]),
        ("head size", [(2, 2), (2, 2), (2, 1), (2, 1), (2, 0), (1, 0)]),
        ("neurons", [(2, 2), (2, 1), (2, 0), (1, 0)]),
    ],
)
def test_a_layer_at_a_time_gives_the_same_weights(name, depths, flan, passes_made, monkeypatch):
    examples = Examples(flan, PAIRS, batch_size=len(PAIRS))
    at_once = OPERATIONS[name](flan, examples)
    monkeypatch.setattr(passes, "_LEAST_ROOM", 0)
    monkeypatch.setattr(passes, "_ROOM_SHARE", 1e-9)
    in_turn = OPERATIONS[name](flan, examples)
    assert [own[1:] for own in passes_made] == [depths[0], *depths]
    torch.testing.assert_close(dict(in_turn.weights), dict(at_once.weights), rtol=0, atol=0)


def test_gradients_of_single_pairs_rank_and_prune_alike(flan, passes_made, monkeypatch):
    examples = Examples(flan, PAIRS[:6])
    ranking, pruned = rank_heads(flan, examples), prune_heads(flan, examples, fraction=0.2)
    assert [own[0] for own in passes_made] == [6] * 4  # the ranking, the moments and two rounds
    passes_made.clear()
    monkeypatch.setattr(passes, "_room", lambda checkpoint: 1)
    assert rank_heads(flan, examples) == pytest.approx(ranking, rel=1e-3)
    assert [own[0] for own in passes_made] == [1] * 6
    again = prune_heads(flan, examples, fraction=0.2)
    torch.testing.assert_close(dict(again.weights), dict(pruned.weights), rtol=0, atol=0)


def test_the_order_of_removal_is_that_of_inverting_anew_each_time():
    torch.manual_seed(0)
    rows, gradients = (
        torch.randn(40, 12).double() @ torch.randn(12, 12).double(),
        torch.randn(4, 9, 3),
    )
    outputs, sensitivities = rows.t() @ rows, (gradients.mT @ gradients).double()
    left = [0, 1, 2, 3]
    removals = pruning._removals(outputs, sensitivities, left, most=9)
    ridged = outputs + 0.01 * outputs.diagonal().diag()

    def cost(head):
        """What least squares on the other heads leaves of this one."""
        own, others = (
            [3 * each + n for each in left if (each == head) == same for n in range(3)]
            for same in (True, False)
        )
        crossed = ridged[others][:, own]
        explained = crossed.t() @ torch.linalg.solve(ridged[others][:, others], crossed)
        return float(((ridged[own][:, own] - explained) * sensitivities[head]).sum())

    assert len(removals) == 3
    for found, head in removals:
        assert (head, found) == (min(left, key=cost), pytest.approx(cost(head)))
        left.remove(head)


def test_a_layer_that_is_too_wide_is_named_before_any_pass(flan, caplog):
    """A feed-forward of T5-11B's width, whose weights are never read."""

    def unread():
        raise KeyboardInterrupt

    width, old = 65536, flan.geometry.feedforward_size
    shapes = {name: [width if n == old else n for n in t.shape] for name, t in flan.weights.items()}
    wide = flan.replace(
        geometry=flan.geometry.replace(feedforward_size=width),
        weights=LazyWeights({n: LazyTensor(s, torch.float32, unread) for n, s in shapes.items()}),
    )
    examples = Examples(flan, PAIRS)
    resize_layers(flan, examples, feedforward_size=20)
    assert "Refitting" not in caplog.text
    with pytest.raises(KeyboardInterrupt):
        resize_layers(wide, examples, decoder_layers=1, feedforward_size=20)
    assert "65,536 wide, takes about 240.5 GB" in caplog.text
