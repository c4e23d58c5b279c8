"""The engine runs a model whenever it can, and follows the modules when they change."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from allennlp.models.archival import load_archive
from torch.nn.utils import parametrize

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.checkpoints.checkpoint import weights_of
from allennlp_t5heads.compat import kernels
from allennlp_t5heads.decoding import runners
from allennlp_t5heads.engine import library
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers import linear
from allennlp_t5heads.layers.batches import Tokens
from support.checkpoint_edits import our_logits, padded_batch, random_checkpoint, relative_error
from support.searches import best_tokens, by_allennlp, with_block
from support.texts import SENTENCES

TEXTS = SENTENCES[:8]
PRECISIONS = ["float32", "bfloat16", "int8"]


def greedy(predictor, **options):
    return best_tokens(predictor.search(TEXTS, beam_size=1, max_steps=6, **options))


def batch_of(predictor):
    return Tokens.padded(predictor.reader.encode_sources(TEXTS[:2]), "cpu")


def copies_of(predictor):
    return [copy for _, copy in runners._copies[predictor.model.t5].kept.values()]


def test_the_engine_is_the_default_and_copies_only_the_output_layer_once(predictor):
    assert predictor.kernels == library.available()[0] and "portable" in library.available()
    (screen,) = copies_of(predictor)
    greedy(predictor)
    assert copies_of(predictor) == [screen] and screen.bits == 16


@pytest.mark.parametrize("name", [*library.available(), "torch"])
def test_forced_kernels_give_the_same_tokens(predictor, name, monkeypatch):
    expected = greedy(predictor)
    monkeypatch.setenv(library.VARIABLE, name)
    assert predictor.kernels == name and greedy(predictor) == expected


def test_kernels_that_cannot_run_are_refused(predictor, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, "sse")
    with pytest.raises(
        InputError, match="KERNELS is 'sse', but can only be one of .*portable, torch"
    ):
        greedy(predictor)


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.5), ("int8", 0.25)])
def test_a_model_that_only_predicts_holds_its_blocks_once(tiny_checkpoint, precision, share):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "attention_head_size": 64}
    module = with_block(tiny_checkpoint).model.t5
    module.build(module.geometry.replace(feedforward_size=256, **sizes), initialize=True)

    def size():
        return sum(
            t.numel() * t.element_size() for t in module.decoder.blocks.state_dict().values()
        )

    before = size()
    module.eval().adopt_weights(weights_of(module), precision)
    assert share < size() / before < share + 0.02
    assert runners.runner_for(module, precision, 9).kernels != "torch"
    assert len(runners._copies[module].kept) == (precision == "int8")  # the output layer's screen


@pytest.mark.parametrize("has_instructions", [False, True])
def test_the_modules_hold_weights_and_cache_in_bfloat16(
    predictor, tiny_checkpoint, has_instructions, monkeypatch
):
    monkeypatch.setattr(kernels, "has_native_bfloat16", lambda device: has_instructions)
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 500)
    monkeypatch.setenv(library.VARIABLE, "torch")
    narrow = T5HeadsPredictor.load(tiny_checkpoint, "bfloat16")
    for name, weight in narrow.model.t5.named_parameters():
        is_small = weight.dim() == 1 or "relative" in name
        assert weight.dtype == (torch.float32 if is_small else torch.bfloat16), name
    block, seen = narrow.model.t5.decoder.blocks[1], set()

    def note(_, inputs):
        seen.add(("residual", inputs[0].dtype))
        for site in inputs[4:]:
            seen.update(("cache", each.dtype) for each in site.cache._tensors.values())

    block.register_forward_pre_hook(note)
    block.self_attention.query.register_forward_hook(lambda *a: seen.add(("product", a[2].dtype)))
    expected = predictor.score(TEXTS, TEXTS)
    assert narrow.score(TEXTS, TEXTS) == pytest.approx(expected, rel=0.02)
    product = torch.bfloat16 if has_instructions else torch.float32
    assert seen == {("residual", torch.float32), ("cache", torch.bfloat16), ("product", product)}


@pytest.mark.parametrize("attention", ["shaw", "gaussian", "rposnet"])
def test_other_attentions_predict_in_bfloat16(tiny_checkpoint, attention):
    torch.manual_seed(0)
    keys = dict.fromkeys(["encoder_attention", "decoder_attention"], {"type": attention})
    checkpoint = random_checkpoint(tiny_checkpoint, **keys)
    wide, narrow = (checkpoint.build(precision=each) for each in ("float32", "bfloat16"))
    assert narrow.decoder.blocks[0].self_attention.value.weight.dtype == torch.bfloat16
    batch = padded_batch(checkpoint.geometry, (9, 4), (3, 7))
    assert 0 < relative_error(our_logits(narrow, batch), our_logits(wide, batch)) < 0.03


def test_only_a_model_that_will_not_train_is_narrowed(tiny_archive):
    def stored(model):
        return model.t5.encoder.blocks[0].self_attention.query.weight.dtype

    assert stored(T5HeadsPredictor.load(tiny_archive, "bfloat16").model) == torch.bfloat16
    archive = load_archive(tiny_archive, overrides={"model.precision": "bfloat16"})
    found = T5HeadsPredictor.from_archive(archive).search(TEXTS)
    assert found == T5HeadsPredictor.load(tiny_archive, "bfloat16").search(TEXTS)
    assert stored(archive.model) == torch.float32


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_hook_on_any_linear_layer_changes_every_result(tiny_checkpoint, precision):
    predictor = T5HeadsPredictor.load(tiny_checkpoint, precision)
    batch = batch_of(predictor)

    def results():
        (outputs,) = predictor.search(TEXTS[:1], beam_size=1, min_steps=3, max_steps=3)
        loss = predictor.model.losses(batch, batch).total.item()
        return loss, predictor.score(TEXTS[:1], TEXTS[1:2]), outputs

    plain = results()
    for name, layer in predictor.model.t5.named_modules():
        if hasattr(layer, "in_features") and "blocks.0" not in name:
            hook = layer.register_forward_hook(lambda _, inputs, output: output)
            assert predictor.kernels == "torch", name
            before = results()
            other = layer.register_forward_hook(lambda _, inputs, output: output * -3)
            assert all(old != new for old, new in zip(before, results())), name
            hook.remove(), other.remove()
    assert results() == plain and predictor.kernels != "torch"


class Negated(torch.nn.Module):
    def forward(self, weight):
        return -weight


CHANGES = {
    "in place": lambda layer: layer.weight.detach().mul_(-3),
    "through data": lambda layer: layer.weight.data.mul_(-3),
    "some rows through data": lambda layer: layer.weight.data[8:99].mul_(-9),
    "one head through data": lambda layer: layer.weight.data[:, 8:16].mul_(-9),
    "new data": lambda layer: setattr(layer.weight, "data", -3 * layer.weight.data),
    "new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight)),
    "hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * -3),
    "parametrisation": lambda layer: parametrize.register_parametrization(
        layer, "weight", Negated()
    ),
}


@pytest.mark.parametrize("layer", ["decoder.blocks.0.layer.0.self_attention.output", "lm_head"])
@pytest.mark.parametrize("name", CHANGES)
def test_the_next_search_sees_a_change(tiny_checkpoint, name, layer):
    predictor = with_block(tiny_checkpoint, beam_size=1, max_steps=6)
    before = greedy(predictor)
    CHANGES[name](predictor.model.t5.get_submodule(layer))
    assert greedy(predictor) == [beams[0] for beams in by_allennlp(predictor, TEXTS)[0]] != before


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
