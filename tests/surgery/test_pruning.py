import pytest
import torch

from allennlp_t5heads import Examples, HeadAttention, prune_heads, read_checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.surgery.heads import all_heads, attentions_of
from support import surgery
from support.checkpoints import FAMILIES
from support.surgery import assert_same_logits, distance, edited, rows_of, silenced, variant
from support.texts import PAIRS

# Layer 0 owns the position table, and loses heads that later layers keep.
HEADS = [("encoder", 0, 0), ("encoder", 0, 1), ("decoder", 0, 1), ("cross", 0, 2)]


@HeadAttention.register("sloped", exist_ok=True)
class Sloped(HeadAttention):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.slopes = torch.nn.Parameter(torch.rand(1, self.num_attention_heads, 1, 1))

    def energies(self, queries, keys, span):
        return queries @ keys.mT - self.slopes * span.offsets.abs()


@HeadAttention.register("counting", exist_ok=True)
class Counting(HeadAttention):
    def energies(self, queries, keys, span):
        return queries @ keys.mT * self.num_attention_heads


def pruned(checkpoint, **choice):
    return prune_heads(checkpoint, Examples(checkpoint, PAIRS), **choice)


@pytest.fixture(scope="module")
def flan(tiny_checkpoint):
    return read_checkpoint(tiny_checkpoint)


@pytest.mark.parametrize("family", FAMILIES)
def test_pruning_silent_heads_keeps_the_logits_and_shrinks_the_tensors(family, make_checkpoint):
    checkpoint = silenced(read_checkpoint(make_checkpoint(family)), HEADS)
    smaller, geometry = pruned(checkpoint, heads=HEADS), checkpoint.geometry

    assert_same_logits(smaller, checkpoint)
    one_head = 4 * geometry.hidden_size * geometry.attention_head_size
    assert checkpoint.num_parameters - smaller.num_parameters == len(HEADS) * one_head
    assert set(all_heads(geometry)) - set(all_heads(smaller.geometry)) == set(HEADS)


@pytest.mark.parametrize("name", [*surgery.PLAIN_VARIANTS, "sloped sloped"])
def test_pruning_silent_heads_of_a_variant_keeps_the_logits(name, tiny_checkpoint):
    checkpoint = silenced(variant(tiny_checkpoint, name), HEADS)
    assert_same_logits(pruned(checkpoint, heads=HEADS), checkpoint)


@pytest.mark.parametrize("name", surgery.GATED_VARIANTS)
def test_a_gated_attention_makes_up_for_the_heads_that_left_its_norm(name, tiny_checkpoint):
    def raise_values(attentions):
        attention = attentions["encoder", 0]
        attention.value.bias[rows_of(attention, 1)] += 10

    head = [("encoder", 0, 1)]
    checkpoint = edited(silenced(variant(tiny_checkpoint, name), head), raise_values)
    smaller = pruned(checkpoint, heads=head)

    def undo(attentions):
        old = attentions_of(checkpoint.build())["encoder", 0].value_norm
        for key, weight in attentions["encoder", 0].value_norm.named_parameters():
            weight.copy_(torch.cat([getattr(old, key)[:6], getattr(old, key)[12:]]))

    assert distance(smaller, checkpoint) < 0.02 * distance(edited(smaller, undo), checkpoint)


def duplicate_first_head(attentions):
    attention = attentions["cross", 1]
    for part in (attention.query, attention.key, attention.value):
        part.weight[rows_of(attention, 2)] = part.weight[rows_of(attention, 0)]


def test_a_kept_head_stands_in_for_its_twin(flan):
    checkpoint, twin = edited(flan, duplicate_first_head), [("cross", 1, 2)]
    assert distance(silenced(checkpoint, twin), checkpoint) > 1e-2
    assert_same_logits(pruned(checkpoint, heads=twin), checkpoint, tolerance=2e-3)


def test_a_fraction_takes_silent_heads_and_only_one_of_two_twins(flan):
    silent = {("encoder", 1, 0), ("decoder", 0, 2), ("decoder", 1, 1)}
    checkpoint = silenced(edited(flan, duplicate_first_head), silent)
    smaller = pruned(checkpoint, fraction=4 / 18)

    removed = set(all_heads(checkpoint.geometry)) - set(all_heads(smaller.geometry))
    assert removed - silent in ({("cross", 1, 0)}, {("cross", 1, 2)})
    assert_same_logits(smaller, checkpoint, tolerance=2e-3)


def test_the_largest_fraction_leaves_one_head_each_at_any_batch_size(flan):
    one, other = (
        prune_heads(flan, Examples(flan, PAIRS[:6], batch_size=size), fraction=0.66)
        for size in (4, 16)
    )
    assert [len(heads) for site in one.geometry.kept_heads.values() for heads in site] == [1] * 6
    assert one.geometry == other.geometry
    assert_same_logits(one, other, tolerance=1e-3)


def test_pruning_again_goes_by_the_original_numbers_and_changes_no_input(flan):
    checkpoint = silenced(flan, HEADS)
    first = pruned(checkpoint, heads=HEADS[:1])
    before = {name: tensor.clone() for name, tensor in first.weights.items()}
    second = pruned(first, heads=HEADS[1:])

    assert second.geometry.heads_at("encoder", 0) == [2]
    assert_same_logits(second, checkpoint)
    pruned(first, fraction=0.2)
    torch.testing.assert_close(dict(first.weights), before, rtol=0, atol=0)
    with pytest.raises(InputError, match="no head encoder:0:0: that attention has the heads 1, 2"):
        pruned(first, heads=HEADS)


@pytest.mark.parametrize(
    "choice, message",
    [
        ({"heads": [("cross", 0, 3)]}, "no head cross:0:3: that attention has the heads 0, 1, 2"),
        ({"heads": [("cross", 2, 0)]}, "the layers are 0 to 1"),
        ({"heads": [("self", 0, 0)]}, "the sites are encoder, decoder, cross"),
        ({"heads": [("decoder", 1, head) for head in range(3)]}, "would empty decoder layer 1"),
        ({"heads": []}, "is empty"),
        ({"fraction": 0.75}, "would empty an attention.* at most 12 can go: a fraction of 0.66"),
        ({"fraction": 0.01}, "none of the 18 heads"),
        ({"fraction": 25}, "between 0 and 1"),
        ({"fraction": float("nan")}, "between 0 and 1"),
        ({"fraction": 0.5, "heads": HEADS}, "either"),
    ],
)
def test_an_impossible_choice_is_refused(choice, message, flan):
    with pytest.raises(InputError, match=message):
        pruned(flan, **choice)


def test_an_attention_that_counts_its_heads_is_refused_by_name(tiny_checkpoint):
    checkpoint = variant(tiny_checkpoint, "dot_product counting")
    with pytest.raises(InputError, match="decoder's counting attention cannot be pruned"):
        pruned(checkpoint, fraction=0.25)
    assert pruned(checkpoint, heads=HEADS[:1]).geometry.heads_at("encoder", 0) == [1, 2, 3]
