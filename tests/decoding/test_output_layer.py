import pytest
import torch
from torch.testing import assert_close

from allennlp_t5heads import T5HeadsModule
from allennlp_t5heads.compat import int8_kernels, kernels
from allennlp_t5heads.decoding import int8, output_layer, precision
from allennlp_t5heads.decoding.output_layer import OutputLayer
from allennlp_t5heads.decoding.top_tokens import top
from allennlp_t5heads.layers.linear import PLAIN
from allennlp_t5heads.testing import AWKWARD_SIZES

KERNELS = [kernel for kernel in int8_kernels.CANDIDATES if kernel.is_exact()]


@pytest.fixture(params=KERNELS, ids=[f"{k.build.__name__}-{k.levels}" for k in KERNELS])
def kernel(request, monkeypatch):
    monkeypatch.setattr(int8, "integer_kernel", lambda: request.param)
    monkeypatch.setattr(output_layer, "_SMALLEST_SCREENED", 0)
    monkeypatch.setattr(output_layer, "_STEPS_BEFORE_SCREENING", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


def wide_module():
    return T5HeadsModule(**{**AWKWARD_SIZES, "vocab_size": 5003, "hidden_size": 64})


def with_outliers(rows):
    hidden = torch.randn(rows, 64)
    hidden[:, 5] *= 200
    return hidden


@pytest.mark.parametrize("vocabulary", [10, 4096, 5003])
@pytest.mark.parametrize("count", [1, 4])
def test_top_is_topk(vocabulary, count):
    torch.manual_seed(0)
    scores = torch.randn(9, vocabulary)
    scores[0, -1], scores[1, :4] = 9, torch.tensor([6.0, 7, 8, 9])
    assert_close(top(scores, count), tuple(scores.topk(count)))


def test_the_screen_is_exact_where_int8_alone_is_wrong(kernel):
    module, hidden = wide_module(), with_outliers(200)
    weight = module.lm_head.weight
    weight[2500:5000] = weight[:2500] + 0.003 * torch.randn(2500, 64)  # near ties
    expected = module.logits(hidden).argmax(1)
    assert not torch.equal(int8.Int8Matrix(weight, 64)(hidden).argmax(1), expected)
    layer = OutputLayer(module, PLAIN, approximate=False)
    assert torch.equal(layer.unscored(hidden, 1, None)[1][:, 0], expected)
    assert layer._int8 is not None

    weight.data.neg_()
    layer.forget_changed()
    assert torch.equal(layer.unscored(hidden, 1, None)[1][:, 0], module.logits(hidden).argmax(1))


def test_the_screen_honours_the_minimum_length(kernel):
    module = wide_module()
    hidden = module.lm_head.weight[[1, 1]]  # the end token's own row
    first, second = module.logits(hidden)[0].topk(2).indices.tolist()
    exact, rough = (OutputLayer(module, PLAIN, approximate) for approximate in (False, True))
    too_short = torch.tensor([False, True])
    for choose in (exact.unscored, exact.scored, rough.unscored, rough.scored):
        assert choose(hidden, 1, too_short)[1].tolist() == [[first], [second]] == [[1], [second]]


def test_int8_scores_are_near_the_exact_ones(kernel):
    module, hidden = wide_module(), 3 * torch.randn(50, 64)
    exact, rough = (OutputLayer(module, PLAIN, a).scored(hidden, 4, None) for a in (False, True))
    assert torch.equal(rough[1], exact[1])
    assert_close(rough[0], exact[0], atol=0.05, rtol=0)


def test_int8_survives_outliers_and_ignores_neighbours(kernel):
    weight, hidden = torch.randn(96, 64), with_outliers(20)
    hidden[3], hidden[4] = 0, hidden[4] * 1e4
    matrix, exact = int8.Int8Matrix(weight, 32), hidden @ weight.t()
    assert ((matrix(hidden) - exact).norm(dim=1) <= 0.02 * exact.norm(dim=1)).all()
    assert_close(matrix(hidden)[:1], matrix(hidden[:1]), atol=0, rtol=1e-5)


def test_bfloat16_warns_on_a_processor_without_it(monkeypatch, caplog):
    for is_native in (True, False):
        monkeypatch.setattr(kernels, "has_native_bfloat16", lambda device, has=is_native: has)
        precision.warn_if_slow("bfloat16", torch.device("cpu"))
        assert ("three times slower" in caplog.text) != is_native
