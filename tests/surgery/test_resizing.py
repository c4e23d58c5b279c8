from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from allennlp_t5heads import Examples, HeadAttention, read_checkpoint, resize_heads
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.surgery import matching
from allennlp_t5heads.surgery.heads import attentions_of
from support import surgery
from support.checkpoints import FAMILIES
from support.surgery import assert_same_logits, distance, edited, variant
from support.texts import PAIRS


@HeadAttention.register("cosine", exist_ok=True)
class Cosine(HeadAttention):
    def energies(self, queries, keys, span):
        return 8 * F.normalize(queries, dim=3) @ F.normalize(keys, dim=3).mT


def resized(checkpoint, *sizes, **options):
    return resize_heads(checkpoint, Examples(checkpoint, PAIRS, **options), *sizes)


@pytest.fixture(scope="module")
def flan(tiny_checkpoint):
    return read_checkpoint(tiny_checkpoint)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_or_a_larger_size_keeps_the_logits(family, make_checkpoint):
    checkpoint = read_checkpoint(make_checkpoint(family))
    size = checkpoint.geometry.attention_head_size
    same, larger = resized(checkpoint, size), resized(checkpoint, size + 3, size + 1)

    torch.testing.assert_close(dict(same.weights), dict(checkpoint.weights), rtol=0, atol=0)
    assert (larger.geometry.attention_head_size, larger.geometry.value_size) == (size + 3, size + 1)
    assert_same_logits(larger, checkpoint)


@pytest.mark.parametrize("name", surgery.VARIANTS)
def test_a_variant_grows_and_shrinks_back_without_loss(name, tiny_checkpoint):
    checkpoint = variant(tiny_checkpoint, name)
    larger = resized(checkpoint, 11, 6 if name in surgery.GATED_VARIANTS else 9)
    assert_same_logits(larger, checkpoint)
    back = resized(larger, 6)
    assert back.num_parameters == checkpoint.num_parameters
    assert_same_logits(back, checkpoint, tolerance=2e-3)


def test_grown_heads_can_learn(flan):
    examples = Examples(flan, PAIRS)
    module = resize_heads(flan, examples, 10).build().eval()
    next(examples.batches()).loss(module).backward()
    for attention in attentions_of(module).values():
        assert attention.query.weight.grad.view(3, 10, 32)[:, 8:].abs().amax(2).min() > 0
        assert attention.output.weight.grad.view(32, 3, 10)[:, :, 8:].abs().amax(0).min() > 0


def test_heads_of_low_rank_shrink_without_loss_wherever_their_rank_lies(flan):
    def lower_rank(attentions):
        torch.manual_seed(0)
        for attention in attentions.values():
            for part, rank in (attention.key, 5), (attention.value, 3):
                mixing = torch.randn(3, 8, rank) @ torch.randn(3, rank, 8) / 6
                part.weight.copy_((mixing @ part.weight.view(3, 8, 32)).flatten(0, 1))
        attentions["cross", 0].query.weight[:8] = attentions["cross", 0].value.weight[:8] = 0

    checkpoint = edited(flan, lower_rank)
    smaller = resized(checkpoint, 5, 3)
    assert checkpoint.num_parameters - smaller.num_parameters == 18 * 32 * 2 * (3 + 5)
    assert_same_logits(smaller, checkpoint, tolerance=5e-3)


def test_shrinking_beats_dropping_rows_and_matching_helps_sharp_heads(flan):
    def sharpen(attentions):
        for attention in attentions.values():
            attention.query.weight *= 3

    def drop_rows(attentions):
        for attention in attentions.values():
            attention.query.weight.view(3, 8, 32)[:, 5:] = 0

    checkpoint = edited(flan, sharpen)
    matched = resized(checkpoint, 5, 8)
    with mock.patch.object(matching, "_RATE", 0):
        unmatched = resized(checkpoint, 5, 8)
    dropped = edited(checkpoint, drop_rows)
    errors = [distance(other, checkpoint) for other in (matched, unmatched, dropped)]
    assert errors[0] < 0.9 * errors[1] < 0.8 * errors[2]


def test_the_batch_size_does_not_change_the_result(flan):
    one, other = (resized(flan, 6, batch_size=size) for size in (5, 16))
    assert distance(one, other) < 1e-3 * distance(one, flan)


def test_what_has_no_meaning_is_refused_by_name(tiny_checkpoint):
    gated = variant(tiny_checkpoint, "dot_product rposnet")
    with pytest.raises(InputError, match="decoder's rposnet attention .* --value-size 6"):
        resized(gated, 4)
    cosine = variant(tiny_checkpoint, "cosine dot_product")
    with pytest.raises(InputError, match="encoder's cosine attention .* --head-size 6"):
        resized(cosine, 8)
    assert_same_logits(resized(cosine, 6, 8), cosine)
    with pytest.raises(InputError, match="at most 256"):
        resized(cosine, 10**9)
