"""The prepared decoder does what the modules do, and follows them when they change."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrize

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.compat import kernels
from allennlp_t5heads.decoding.sublayers import PreparedAttention, PreparedFeedForward
from allennlp_t5heads.layers.batches import Tokens
from support.searches import best_tokens, by_allennlp, with_block
from support.texts import SENTENCES

TEXTS = SENTENCES[:8]
PRECISIONS = ["float32", "bfloat16", "int8"]


def greedy(predictor, **options):
    return best_tokens(predictor.search(TEXTS, beam_size=1, max_steps=6, **options))


def batch_of(predictor):
    return Tokens.padded(predictor.reader.encode_sources(TEXTS[:2]), "cpu")


def test_plain_layers_are_prepared_once(predictor):
    decoder = predictor.model.t5.prepared()
    kinds = [type(part) for part in decoder.parts.decoder.modules()]
    assert (kinds.count(PreparedAttention), kinds.count(PreparedFeedForward)) == (4, 2)
    assert not any(issubclass(kind, torch.nn.Linear) for kind in kinds)
    greedy(predictor)
    assert predictor.model.t5.prepared() is decoder


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_hook_on_any_linear_layer_changes_every_result(tiny_checkpoint, precision):
    predictor = T5HeadsPredictor.load(tiny_checkpoint, precision)
    batch = batch_of(predictor)

    def results():
        (outputs,) = predictor.search(TEXTS[:1], beam_size=1, min_steps=3, max_steps=3)
        loss = predictor.model.losses(batch, batch).total.item()
        return loss, predictor.score(TEXTS[:1], TEXTS[1:2]), outputs

    before = results()
    for name, layer in predictor.model.t5.named_modules():
        if isinstance(layer, torch.nn.Linear) and "blocks.0" not in name:
            hook = layer.register_forward_hook(lambda _, inputs, output: output * -3)
            assert all(old != new for old, new in zip(before, results())), name
            hook.remove()
    assert results() == before


class Negated(torch.nn.Module):
    def forward(self, weight):
        return -weight


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(-3),
    "through data": lambda layer: layer.weight.data.mul_(-3),
    "one head through data": lambda layer: layer.weight.data[:, 8:16].mul_(-9),
    "new data": lambda layer: setattr(layer.weight, "data", -3 * layer.weight.data),
    "new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
    "hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * -3),
    "parametrisation": lambda layer: parametrize.register_parametrization(
        layer, "weight", Negated()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_search_sees_a_change(tiny_checkpoint, name):
    predictor = with_block(tiny_checkpoint, beam_size=1, max_steps=6)
    before = greedy(predictor)
    CHANGES[name](predictor.model.t5.decoder.blocks[0].self_attention.output)
    assert greedy(predictor) == [beams[0] for beams in by_allennlp(predictor, TEXTS)[0]] != before


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_neighbours_change_nothing(tiny_checkpoint, precision):
    predictor = T5HeadsPredictor.load(tiny_checkpoint, precision)
    assert greedy(predictor, batch_size=1) == greedy(predictor)


def test_without_kernels_the_result_is_the_same(predictor, own_predictor, monkeypatch):
    expected = greedy(predictor)
    monkeypatch.setattr(kernels, "_onednn_works", lambda dtype: False)
    monkeypatch.setattr(kernels, "_mkl_works", lambda: False)
    monkeypatch.setattr(kernels, "HAS_FUSED_ATTENTION", False)
    assert greedy(own_predictor) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_narrow_precisions_stay_close(predictor, tiny_checkpoint, precision):
    narrow = T5HeadsPredictor.load(tiny_checkpoint, precision)
    wide, narrow = (each.generate(SENTENCES, 2, 2) for each in (predictor, narrow))
    assert sum(map(str.__eq__, wide, narrow)) >= 0.7 * len(SENTENCES)


def test_four_threads_share_one_predictor(own_predictor):
    jobs = [{"beam_size": 1}, {"beam_size": 3}, {"top_p": 0.9, "seed": 0}, {"banned": ["e"]}] * 2

    def run(options):
        return own_predictor.generate(TEXTS, max_steps=8, batch_size=3, **options)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, jobs)) == list(map(run, jobs))


def test_autocast_trains_and_searches(own_predictor):
    model, batch = own_predictor.model, batch_of(own_predictor)
    wide, expected = model.losses(batch, batch).total, greedy(own_predictor)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = model.losses(batch, batch).total
        narrow.backward()
        assert greedy(own_predictor) == expected  # The search keeps the model's own precision.
    assert narrow != wide and narrow.item() == pytest.approx(wide.item(), rel=0.02)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_a_model_that_has_searched_can_be_copied_and_trained(own_predictor):
    expected, (ids, mask) = greedy(own_predictor), batch_of(own_predictor)
    for model in (
        copy.deepcopy(own_predictor.model),
        pickle.loads(pickle.dumps(own_predictor.model)),
    ):
        assert greedy(T5HeadsPredictor(model, own_predictor.reader)) == expected
    module = own_predictor.model.t5.train()
    module(ids, mask, ids).loss.backward()
    assert all(weight.grad is not None for weight in module.parameters())
