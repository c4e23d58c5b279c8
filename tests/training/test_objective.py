import copy
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from allennlp.common import Params
from allennlp.nn.checkpoint import CheckpointWrapper
from torch.testing import assert_close

from allennlp_t5heads import T5HeadsModule
from allennlp_t5heads.compat import kernels
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.layout import Layout
from allennlp_t5heads.layers.linear import Linear, linear
from allennlp_t5heads.layers.precision import multiplying_in
from allennlp_t5heads.modules import encoder_decoder
from allennlp_t5heads.modules.stack import StackOutput
from allennlp_t5heads.testing import AWKWARD_SIZES, random_tokens, run
from allennlp_t5heads.training import loss
from allennlp_t5heads.training.disagreement import TERMS, Disagreement
from allennlp_t5heads.training.objective import Objective
from allennlp_t5heads.training.scheduled_sampling import ScheduledSampling


def small(**keys):
    torch.manual_seed(0)
    return T5HeadsModule(**{**AWKWARD_SIZES, **keys})


def gradients(total, module):
    module.zero_grad()
    total.backward()
    return {name: weight.grad.clone() for name, weight in module.named_parameters()}


def sampling(**keys):
    return ScheduledSampling.from_params(Params(keys))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_chunked_cross_entropy_equals_torchs(smoothing, monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 4 * 4100)
    torch.manual_seed(0)
    layer = Linear(32, 4100, bias=False)
    inputs = torch.randn(11, 32, requires_grad=True), layer.weight
    labels, logits = torch.randint(4100, (11,)), inputs[0] @ inputs[1].t()
    ours, surprisals = loss.cross_entropy(inputs[0], layer, labels, smoothing, scale=1 / 11)
    assert "_CrossEntropy" in ours.grad_fn.name()
    theirs = F.cross_entropy(logits, labels, label_smoothing=smoothing)
    assert len(list(loss.row_chunks(11, 4100))) == 3
    assert_close(ours, theirs)
    assert_close(surprisals, F.cross_entropy(logits, labels, reduction="none"))
    assert_close(torch.autograd.grad(ours / 2, inputs), torch.autograd.grad(theirs / 2, inputs))


def test_uniform_predictions_cost_the_same_whatever_the_smoothing():
    total, _ = loss.cross_entropy(torch.zeros(1, 3), Linear(3, 7, False), torch.tensor([2]), 0.3)
    assert total.item() == pytest.approx(math.log(7))


@pytest.mark.parametrize("rows", [3, 100])
def test_large_layers_have_torchs_gradients(rows):
    torch.manual_seed(0)
    layer, x = Linear(512, 384, bias=rows > 3), torch.randn(rows, 512, requires_grad=True)
    inputs, upstream = (x, *layer.parameters()), torch.randn(rows, 384)
    ours, theirs = layer(x), F.linear(*inputs)
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_bfloat16_stays_near_float32_with_float32_gradients():
    module, batch = small(bias=True), (random_tokens(7, 5), random_tokens(6, 8))
    wide, narrow = (Objective(p)(module, *batch).total for p in ("float32", "bfloat16"))
    assert (narrow == wide) == kernels.rounds_each_term()
    assert narrow.item() == pytest.approx(wide.item(), rel=0.01)
    wide, narrow = (
        torch.cat([g.flatten() for g in gradients(total, module).values()])
        for total in (wide, narrow)
    )
    assert narrow.dtype == torch.float32
    assert (narrow - wide).norm() < 0.1 * wide.norm()


def test_bfloat16_loses_no_term_of_a_long_sum():
    """A sum that is kept in bfloat16 stops at 256."""
    ones = torch.ones(8, 1024)
    with multiplying_in("bfloat16", ones.device):
        assert linear(ones, ones).tolist() == [[1024] * 8] * 8


def test_memory_is_released_only_before_a_large_tables_gradient(monkeypatch):
    module, batch = small(dropout=0), (random_tokens(7, 5), random_tokens(6, 8))
    release = mock.Mock(wraps=encoder_decoder.release_freed_memory)
    monkeypatch.setattr(encoder_decoder, "release_freed_memory", release)
    plain = gradients(Objective()(module, *batch).total, module)
    monkeypatch.setattr(encoder_decoder, "_LARGE_TABLE", module.token_embeddings.weight.numel())
    total = Objective()(module, *batch).total
    assert release.call_count == 0
    assert_close(gradients(total, module), plain)
    assert release.call_count == 1


def cosine_record(*heads):
    vectors = torch.tensor([heads], dtype=torch.float64)
    return SimpleNamespace(values=vectors, outputs=vectors)


@pytest.mark.parametrize("term", ["subspace", "output"])
@pytest.mark.parametrize(
    ("heads", "expected"),
    [
        ([[1, 2], [2, 4]], -1),
        ([[3, 4]], -1),
        ([[1, 0, 0], [0, 2, 0], [0, 0, 3]], -1 / 3),
        ([[1, 0], [1, 3**0.5]], -0.75),
        ([[1, 1], [-2, -2]], 0),
        ([[0, 0], [0, 0]], 0),
    ],
)
def test_cosine_terms_by_hand(term, heads, expected):
    assert TERMS[term](cosine_record(*heads)).item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("heads", "expected"),
    [([[1, 0], [1, 0]], -1), ([[1, 0], [0, 1]], -0.5), ([[1, 0], [0.5, 0.5]], -0.625)],
)
def test_position_term_by_hand(heads, expected):
    weights = torch.tensor(heads, dtype=torch.float32).view(1, 2, 1, 2)
    record = SimpleNamespace(weights=weights, queries=Layout(torch.ones(1, 1)))
    assert TERMS["position"](record).item() == pytest.approx(expected)


def pairwise(term, record):
    if term == "position":
        vectors = record.queries.pack(record.weights.transpose(1, 2))
    else:
        vectors = F.normalize(record.values if term == "subspace" else record.outputs, dim=2)
    return -(vectors @ vectors.transpose(1, 2)).mean()


@pytest.mark.parametrize("sites", [["encoder", "decoder", "cross"], ["cross"]])
@pytest.mark.parametrize("terms", [["subspace"], ["position"], ["output"], list(TERMS)])
def test_disagreement_is_the_pairwise_mean_with_its_gradient(terms, sites):
    module = small(num_encoder_layers=3).double()
    source, target = random_tokens(7, 3), random_tokens(4, 6)
    losses = Objective(disagreement=Disagreement(terms, sites, 0.5))(module, source, target)
    logits, records = run(module, source, target._replace(ids=module.shift_right(target.ids)))
    by_site = [
        torch.stack([pairwise(term, r) for r in records if r.site == site]).mean()
        for term in terms
        for site in sites
    ]
    expected = sum(by_site) / len(sites)
    entropy = F.cross_entropy(logits[target.mask], target.ids[target.mask])
    assert_close((losses.disagreement, losses.cross_entropy), (expected, entropy))
    assert_close(gradients(losses.total, module), gradients(entropy - 0.5 * expected, module))


@pytest.mark.parametrize("wrapper", ["torch", "fairscale"])
@pytest.mark.parametrize("attention", ["dot_product", "rposnet"])
def test_gradient_checkpointing_changes_no_gradient(wrapper, attention):
    plain = small(dropout=0.2, encoder_attention=attention, decoder_attention=attention)
    wrapped = copy.deepcopy(plain)
    wrapped.wrap_blocks(CheckpointWrapper.by_name(wrapper)())
    objective = Objective(disagreement=Disagreement(list(TERMS)))
    batch, results = (random_tokens(7, 3), random_tokens(4, 6)), []
    for module in (plain, wrapped):
        torch.manual_seed(1)
        results.append(gradients(objective(module, *batch).total, module))
    assert_close(*results)


def test_validation_has_neither_disagreement_nor_sampling():
    module, batch = small().eval(), (random_tokens(7, 3), random_tokens(4, 6))
    objective = Objective("float32", 0.0, Disagreement(), sampling(type="linear", k=0.0, c=0.0))
    assert objective.eval()(module, *batch).total == Objective()(module, *batch).total


def test_position_term_is_refused_without_a_softmax():
    module = small(decoder_attention="gaussian")
    Disagreement(["position"], ["encoder", "cross"]).check_suits(module)
    with pytest.raises(InputError, match="decoder_attention has none"):
        Disagreement(["position"]).check_suits(module)


@pytest.mark.parametrize(
    ("keys", "step", "expected"),
    [
        (dict(type="linear", k=1, c=1e-4, floor=0.3), 5000, 0.5),
        (dict(type="linear", k=1, c=1e-4, floor=0.3), 10_000, 0.3),
        (dict(type="exponential", k=0.999), 1000, 0.367695),
        (dict(type="inverse_sigmoid", k=1000), 0, 0.999001),
        (dict(type="inverse_sigmoid", k=1000), 1000 * math.log(1000), 0.5),
        (dict(type="inverse_sigmoid", k=1), 10**9, 0.0),
    ],
)
def test_schedules(keys, step, expected):
    assert sampling(**keys).gold_probability(step) == pytest.approx(expected, abs=1e-6)


def test_each_input_is_the_guess_of_the_slot_before():
    module = small(tie_word_embeddings=False).double()
    source, target = random_tokens(7, 3), random_tokens(4, 6)
    objective = Objective(scheduled_sampling=sampling(type="linear", k=0.0, c=0.0))
    first_pass = run(module, source, target._replace(ids=module.shift_right(target.ids)))[0]
    guesses = target._replace(ids=module.shift_right(first_pass.argmax(2)))
    logits = run(module, source, guesses)[0]
    expected = F.cross_entropy(logits[target.mask], target.ids[target.mask])
    assert_close(objective(module, source, target).total, expected)


@pytest.mark.parametrize("top_k", [None, 13])
def test_mixed_guesses_and_a_coin_for_each_token(top_k):
    module, hidden = small(), torch.randn(2000, 10)
    first_pass = StackOutput(hidden, Layout(torch.ones(1000, 2)))
    mixer = sampling(k=1.0, top_k=top_k).mixer(module, first_pass, 0.75)
    mixed = mixer(torch.zeros(2000, 10))
    swapped = mixed[1::2].any(1)
    assert not mixed[0::2].any()
    assert 200 < swapped.sum() < 300
    expected = module.logits(hidden[0::2]).softmax(1) @ module.token_embeddings.weight
    assert_close(mixed[1::2][swapped], expected[swapped])
