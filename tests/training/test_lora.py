"""Training with the `lora` key, and what such a run leaves behind."""

import importlib.util
import json
import shutil
import sys

import pytest
import torch
from allennlp.data import Vocabulary
from allennlp.nn.checkpoint import CheckpointWrapper

from allennlp_t5heads import T5HeadsModel, T5HeadsPredictor
from allennlp_t5heads.checkpoints import open_model, open_source, read_checkpoint
from allennlp_t5heads.checkpoints.weight_names import their_name
from allennlp_t5heads.compat import kernels
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers import linear
from allennlp_t5heads.layers import precision as precisions
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.training.adapters import Lora
from support.checkpoint_edits import (
    assert_same_logits,
    copy_checkpoint,
    padded_batch,
    reference_output,
    relative_error,
    stored_tensors,
)
from support.checkpoints import reference_model
from support.runs import assert_same_weights, metrics_of, train, trained
from support.texts import PAIRS

HAS_PEFT = importlib.util.find_spec("peft") is not None
needs_peft = pytest.mark.skipif(not HAS_PEFT, reason="peft does not run on the classic stack")

OVERRIDES = {
    "model.lora": {"rank": 2, "alpha": 6, "dropout": 0.1, "targets": ["query", "value", "wo"]},
    "model.metrics": ["chrf"],
    "trainer.optimizer.lr": 0.02,
    "trainer.num_epochs": 2,
}
NARROW = {**OVERRIDES, "model.precision": "bfloat16"}
BOTH_RUNS = pytest.mark.parametrize("which", ["run", "narrow_run"])


@pytest.fixture(scope="module")
def narrow_run(tiny_checkpoint, pairs_file, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("narrow") / "run", tiny_checkpoint, pairs_file, NARROW)


@pytest.fixture(scope="module")
def run(tiny_checkpoint, pairs_file, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("lora") / "run", tiny_checkpoint, pairs_file, OVERRIDES)


def on_reference(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(reference_model(base), str(adapter)).eval()


@needs_peft
@BOTH_RUNS
def test_checkpoints_hold_only_the_adapter_and_the_archive_has_it_merged(
    request, which, tiny_checkpoint
):
    run = request.getfixturevalue(which)
    best = load_tensors(run / "best.th")
    assert all(".lora_" in name for name in {*best, *load_tensors(run / "model_state_e1_b0.th")})
    assert len(best) == 2 * (2 * 3 + 2 * 5)
    merged = read_checkpoint(run / "model.tar.gz").weights
    for name, expected in read_checkpoint(tiny_checkpoint).weights.items():
        stem = "t5." + name.replace(".weight", ".lora_")
        if stem + "A.default.weight" in best:
            change = 6 / 2 * best[stem + "B.default.weight"] @ best[stem + "A.default.weight"]
            assert change.abs().max() > 1e-3
            expected = expected + change
        torch.testing.assert_close(merged[name], expected)


@needs_peft
def test_the_archive_scores_as_validation_did(run, pairs_file, run_allennlp, tmp_path):
    scores = tmp_path / "scores.json"
    run_allennlp("evaluate", run / "model.tar.gz", pairs_file, "--output-file", scores)
    for key in ("perplexity", "chrf"):
        expected = metrics_of(run)[f"best_validation_{key}"]
        assert json.loads(scores.read_text())[key] == pytest.approx(expected, rel=1e-4)


@needs_peft
def test_a_run_on_a_bfloat16_base_predicts_as_validation_did(narrow_run, pairs_file, run_allennlp):
    scores, archive = narrow_run.parent / "scores.json", narrow_run / "model.tar.gz"
    run_allennlp("evaluate", archive, pairs_file, "--output-file", scores)
    expected = metrics_of(narrow_run)["best_validation_perplexity"]
    assert json.loads(scores.read_text())["perplexity"] == pytest.approx(expected, rel=0.01)
    assert T5HeadsPredictor.load(narrow_run).model.t5.held_precision == "bfloat16"


@needs_peft
def test_both_exports_give_our_logits(run, tiny_checkpoint, run_allennlp, tmp_path):
    module = open_model(run).model.t5
    run_allennlp("t5heads", "export", run, tmp_path / "merged")
    assert_same_logits(module, reference_model(tmp_path / "merged"))
    run_allennlp("t5heads", "export", run / "model.tar.gz", tmp_path / "adapter", "--adapter")
    assert_same_logits(module, on_reference(tiny_checkpoint, tmp_path / "adapter"))
    assert_same_logits(
        read_checkpoint(tmp_path / "adapter").build(), reference_model(tmp_path / "merged")
    )


@needs_peft
@pytest.mark.parametrize("wrapper", [None, "torch"])
def test_gradients_are_those_of_peft(tiny_checkpoint, wrapper):
    from peft import LoraConfig, inject_adapter_in_model

    lora = Lora(rank=3, targets=["q", "value", "wi_0", "output"])
    wrapper = wrapper and CheckpointWrapper.by_name(wrapper)()
    model = T5HeadsModel(
        Vocabulary(), tiny_checkpoint, module={"dropout": 0}, checkpoint_wrapper=wrapper, lora=lora
    )
    reference = inject_adapter_in_model(
        LoraConfig(**lora.settings), reference_model(tiny_checkpoint)
    )
    theirs = {name: each for name, each in reference.named_parameters() if each.requires_grad}
    ours = {their_name(n): each for n, each in model.t5.named_parameters() if each.requires_grad}
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        weight.data = theirs[name].data.normal_(std=0.1).clone()
    source, source_mask, labels, label_mask = batch = padded_batch(
        model.t5.geometry, (9, 4), (3, 7)
    )
    reference_output(reference, batch).loss.backward()
    model.train()(
        source_tokens={"tokens": {"token_ids": source, "mask": source_mask}},
        target_tokens={"tokens": {"token_ids": labels, "mask": label_mask}},
    )["loss"].backward()
    assert max(relative_error(ours[name].grad, theirs[name].grad) for name in ours) < 1e-4


@needs_peft
@pytest.mark.parametrize("has_instructions", [False, True])
def test_a_bfloat16_base_gives_the_gradients_of_its_rounded_weights(
    tiny_checkpoint, tmp_path, has_instructions, monkeypatch
):
    monkeypatch.setattr(kernels, "has_native_bfloat16", lambda device: has_instructions)
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 500)
    tensors = {name: each.bfloat16() for name, each in stored_tensors(tiny_checkpoint).items()}
    base, gradients, saved = copy_checkpoint(tiny_checkpoint, tmp_path / "base", tensors), [], []
    restored = precisions._restored
    monkeypatch.setattr(
        precisions, "_restored", lambda kept: saved.append(kept[0]) or restored(kept)
    )
    for precision in ("float32", "bfloat16"):
        keys = {"module": {"dropout": 0}, "precision": precision, "lora": Lora(3)}
        model = T5HeadsModel(Vocabulary(), base, **keys).train()
        adapters = [weight for weight in model.parameters() if weight.requires_grad]
        torch.manual_seed(0)
        for weight in adapters:
            weight.data.normal_(std=0.1)
        batch = padded_batch(model.t5.geometry, (9, 4), (3, 7))
        saved.clear()
        loss = model.losses(Tokens(*batch[:2]), Tokens(*batch[2:])).total
        loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in adapters]))
    frozen = {weight.shape for weight in model.parameters() if weight.dtype == torch.bfloat16}
    assert {model.t5.lm_head.weight.shape, (24, 32), (32, 24)} <= frozen
    kept = {each.data_ptr() for each in saved if each.shape in frozen}
    assert kept and kept <= {weight.data_ptr() for weight in model.parameters()}  # and no copy
    assert gradients[1].dtype == loss.dtype == torch.float32
    assert relative_error(gradients[1], gradients[0]) < (0.1 if has_instructions else 0.01)


@needs_peft
@BOTH_RUNS
def test_a_recovered_run_ends_with_the_same_adapter(
    request, which, tiny_checkpoint, pairs_file, tmp_path
):
    run = request.getfixturevalue(which)
    copy = shutil.copytree(run, tmp_path / "run")
    for file in [*copy.glob("*_e2_b0.th"), copy / "model.tar.gz"]:
        file.unlink()
    trained(copy, tiny_checkpoint, pairs_file, OVERRIDES if which == "run" else NARROW, "--recover")
    assert_same_weights(copy / "model_state_e2_b0.th", run / "model_state_e2_b0.th")


@needs_peft
def test_averaging_takes_the_mean_of_the_merged_models(run, run_allennlp, tmp_path):
    mean = tmp_path / "mean.tar.gz"
    run_allennlp("t5heads", "average", run, mean, "--last", 2)
    with open_source(run) as source:
        first, second = (source.read(run / f"model_state_e{e}_b0.th").weights for e in (1, 2))
    expected = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(read_checkpoint(mean).weights, expected)
    result = run_allennlp("t5heads", "export", mean, tmp_path / "adapter", "--adapter")
    assert "has no adapter" in result.stderr


@needs_peft
def test_only_the_archive_outlives_a_changed_or_lost_base(tiny_checkpoint, pairs_file, tmp_path):
    base = copy_checkpoint(tiny_checkpoint, tmp_path / "base")
    overrides = {**OVERRIDES, "trainer.num_epochs": 1, "trainer.checkpointer": {}}
    run = trained(tmp_path / "run", base, pairs_file, overrides)
    expected = T5HeadsPredictor.load(run).score(*zip(*PAIRS[:3]))
    shutil.rmtree(base)
    assert T5HeadsPredictor.load(run / "model.tar.gz").score(*zip(*PAIRS[:3])) == expected
    with pytest.raises(InputError, match="only an adapter.*base' does not exist"):
        read_checkpoint(run)
    tensors = {name: 1.01 * each for name, each in stored_tensors(tiny_checkpoint).items()}
    copy_checkpoint(tiny_checkpoint, base, tensors)
    with pytest.raises(InputError, match="does not have the weights that .* began with"):
        read_checkpoint(run)
    assert "began with" in train(run, base, pairs_file, overrides, "--recover").stderr


@needs_peft
@pytest.mark.parametrize(
    "keys, message",
    [
        ({"model.lora": {"targets": ["querry"]}}, "this model's layers: query, key, value, output"),
        ({"model.lora": {"rank": 0}}, "positive rank"),
        ({"model.lora": {}, "model.load_weights": False}, "load_weights is false"),
    ],
)
def test_a_wrong_key_is_named(tiny_checkpoint, pairs_file, tmp_path, keys, message):
    assert message in train(tmp_path / "run", tiny_checkpoint, pairs_file, keys).stderr


def test_without_peft_the_key_is_refused(tiny_checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="model.lora needs the peft library.*current stack"):
        T5HeadsModel(Vocabulary(), tiny_checkpoint, lora=Lora())
