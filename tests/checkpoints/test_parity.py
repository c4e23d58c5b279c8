"""Logits, loss, gradients and greedy text against transformers, for every family and file form."""

from pathlib import Path

import pytest
import torch
from allennlp.data import Vocabulary
from huggingface_hub import snapshot_download
from huggingface_hub.utils import LocalEntryNotFoundError

from allennlp_t5heads.checkpoints.weight_names import their_name
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.t5_module import T5HeadsModule
from support.checkpoint_edits import (
    assert_same_logits,
    copy_checkpoint,
    padded_batch,
    reference_output,
    relative_error,
    stored_tensors,
)
from support.checkpoints import FAMILIES, reference_model
from support.texts import PAIRS

TOLERANCE = 1e-4


def assert_training_parity(name, reference, **lengths):
    """Through the module's own `forward`, and through the Model with its chunked loss."""
    module = T5HeadsModule.from_pretrained_module(name, dropout=0.0).train()
    source, source_mask, labels, label_mask = batch = padded_batch(module.geometry, **lengths)
    expected = reference_output(reference, batch)
    expected.loss.backward()
    gradients = {name: weight.grad for name, weight in reference.named_parameters()}

    def assert_same_step(t5, loss):
        assert relative_error(loss, expected.loss) < TOLERANCE
        loss.backward()
        ours = {their_name(name): weight.grad for name, weight in t5.named_parameters()}
        assert ours.keys() == gradients.keys()
        errors = {name: relative_error(ours[name], gradients[name]) for name in ours}
        assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}

    output = module(source, source_mask, labels, label_mask)
    assert relative_error(output.logits[label_mask], expected.logits[label_mask]) < TOLERANCE
    assert_same_step(module, output.loss)

    model = T5HeadsModel(vocab=Vocabulary(), model_name=name, module={"dropout": 0.0}).train()
    output = model(
        source_tokens={"tokens": {"token_ids": source, "mask": source_mask}},
        target_tokens={"tokens": {"token_ids": labels, "mask": label_mask}},
    )
    assert_same_step(model.t5, output["loss"])


def assert_same_greedy_text(name, reference, texts, steps):
    predictor = T5HeadsPredictor.load(name)
    tokenizer = predictor.model.tokenizer
    rows = [torch.tensor(ids) for ids in tokenizer.encode(texts)]
    pad = torch.nn.utils.rnn.pad_sequence
    expected = reference.generate(
        input_ids=pad(rows, batch_first=True, padding_value=tokenizer.pad_id),
        attention_mask=pad([torch.ones_like(row) for row in rows], batch_first=True),
        max_length=steps + 1,
        num_beams=1,
        bad_words_ids=[[i] for i in range(len(tokenizer), reference.config.vocab_size)] or None,
    )
    expected_texts = tokenizer.decode(expected[:, 1:].tolist())
    assert len(set(expected_texts)) > 1
    assert predictor.generate(texts, beam_size=1, max_steps=steps) == expected_texts


@pytest.mark.parametrize("family", FAMILIES)
def test_family_trains_as_in_transformers(make_checkpoint, family):
    folder = make_checkpoint(family)
    assert_training_parity(str(folder), reference_model(folder))


@pytest.mark.parametrize("family", FAMILIES)
def test_family_writes_the_same_greedy_text(make_checkpoint, family):
    folder = make_checkpoint(family)
    texts = [english for english, _ in PAIRS[:6]]
    assert_same_greedy_text(str(folder), reference_model(folder), texts, steps=12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_every_file_form_gives_the_same_logits(tiny_checkpoint, tmp_path, form, shards, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in stored_tensors(tiny_checkpoint).items()}
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", tensors, form, shards)
    reference = reference_model(tiny_checkpoint)
    for weight in reference.parameters():
        weight.data = weight.data.to(dtype).float()
    module = T5HeadsModule.from_pretrained_module(str(folder))
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    assert_same_logits(module, reference)


@pytest.mark.parametrize(
    "settings",
    [
        {"layer_norm_epsilon": 0.1},
        {"relative_attention_max_distance": 40},
        {"feed_forward_proj": "gated-silu", "dense_act_fn": "silu"},
        {"feed_forward_proj": "gated-relu", "dense_act_fn": "relu"},
        {"dense_act_fn": "gelu"},
        {"decoder_start_token_id": 5},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_settings_without_tensors_are_honoured(tiny_checkpoint, tmp_path, settings):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", form="bin", **settings)
    (folder / "generation_config.json").unlink(missing_ok=True)  # Its start id would win.
    assert_same_logits(T5HeadsModule.from_pretrained_module(str(folder)), reference_model(folder))


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_published_model(name, tmp_path):
    try:  # Only the hub's own client may cause a skip, so that a fault in our loading fails.
        files = ["*.json", "spiece.model", "model.safetensors"]
        folder = Path(snapshot_download(name, allow_patterns=files, ignore_patterns="*/*"))
    except LocalEntryNotFoundError:
        pytest.skip(f"{name} is not cached, and the hub cannot be reached")
    if not hasattr(torch, "compile"):  # the classic transformers reads no safetensors
        folder = copy_checkpoint(folder, tmp_path / "copy", form="bin")
    reference = reference_model(folder)
    texts = [
        f"translate English to German: {text}"
        for text in ("Where is the house?", "The cat sleeps.")
    ]
    assert_same_greedy_text(name, reference, texts, steps=12)
    assert_training_parity(name, reference, source_lengths=(135, 9), target_lengths=(4, 12))
