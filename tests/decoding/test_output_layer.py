from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.compat import int8_kernels, kernels
from allennlp_t5heads.decoding import int8, output_layer
from allennlp_t5heads.decoding.output_layer import OutputLayer, Screen
from allennlp_t5heads.decoding.top_tokens import top
from allennlp_t5heads.layers import precision
from allennlp_t5heads.layers.linear import Linear
from support.texts import SENTENCES

KERNELS = [kernel for kernel in int8_kernels.CANDIDATES if kernel.is_exact()]


@pytest.fixture(params=KERNELS, ids=[f"{k.build.__name__}-{k.levels}" for k in KERNELS])
def kernel(request, monkeypatch):
    monkeypatch.setattr(int8_kernels, "integer_kernel", lambda: request.param)
    monkeypatch.setattr(output_layer, "_SMALLEST_SCREENED", 0)
    monkeypatch.setattr(output_layer, "_STEPS_BEFORE_SCREENING", 0)
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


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
    weight, hidden = torch.randn(5003, 64), with_outliers(200)
    weight[2500:5000] = weight[:2500] + 0.003 * torch.randn(2500, 64)  # near ties
    expected = (hidden @ weight.t()).argmax(1)
    assert not torch.equal(int8.Int8Matrix(weight, 64)(hidden).argmax(1), expected)
    assert torch.equal(Screen(weight).best(hidden, lambda logits: logits)[1][:, 0], expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"min_steps": 5}, {"banned": ["e"]}, {"choices": SENTENCES[:9]}],
    ids=lambda o: "-".join(o),
)
def test_generate_screens_and_gives_the_scored_text(kernel, own_predictor, options):
    scored = own_predictor.search(SENTENCES[:9], beam_size=1, max_steps=20, **options)
    with mock.patch.object(Screen, "best", autospec=True, side_effect=Screen.best) as screen:
        texts = own_predictor.generate(SENTENCES[:9], 1, 20, **options)
    assert screen.call_count > 3
    assert texts == [outputs[0].text for outputs in scored]


def test_int8_searches_agree_with_and_without_scores(kernel, tiny_checkpoint):
    predictor = T5HeadsPredictor.load(tiny_checkpoint, "int8")
    scored = predictor.search(SENTENCES[:9], beam_size=1, max_steps=9, min_steps=4)
    assert predictor.generate(SENTENCES[:9], 1, 9, min_steps=4) == [row[0].text for row in scored]
    assert "_screen" in vars(predictor.model.t5.prepared("int8").output)


def test_int8_leaders_have_float32_logits(kernel):
    layer, hidden = Linear(64, 5003, bias=False), 30 * torch.randn(50, 64)
    exact, rough = (OutputLayer(layer, 1.0, name).logits(hidden) for name in ("float32", "int8"))
    assert not torch.allclose(rough, exact, atol=1e-3)
    assert_close(tuple(rough.topk(4)), tuple(exact.topk(4)))
    assert_close(rough.logsumexp(1), exact.logsumexp(1), atol=0.05, rtol=0)


def test_int8_survives_outliers_and_ignores_neighbours(kernel):
    weight, hidden = torch.randn(96, 64), with_outliers(20)
    hidden[3], hidden[4] = 0, hidden[4] * 1e4
    matrix, exact = int8.Int8Matrix(weight, 32), hidden @ weight.t()
    assert ((matrix(hidden) - exact).norm(dim=1) <= 0.02 * exact.norm(dim=1)).all()
    assert_close(matrix(hidden)[:1], matrix(hidden[:1]), atol=0, rtol=1e-5)


def test_bfloat16_warns_on_a_processor_without_it(monkeypatch, caplog):
    for is_native in (True, False):
        monkeypatch.setattr(kernels, "has_native_bfloat16", lambda device, has=is_native: has)
        precision.warn_once_if_slow.__wrapped__("bfloat16", torch.device("cpu"))
        assert ("three times slower" in caplog.text) != is_native
