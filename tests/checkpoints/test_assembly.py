"""How `module`, `load_weights` and `weights_path` combine with a checkpoint."""

import pytest
import torch

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.modules.encoder_decoder import with_rows
from support.checkpoint_edits import copy_checkpoint, stored_tensors

SMALL = {"hidden_size": 10, "num_attention_heads": 3, "feedforward_size": 8}


@pytest.mark.parametrize(
    "key, wanted, stored",
    [
        ("hidden_size", 64, 32),
        ("num_attention_heads", 4, 3),
        ("attention_head_size", 16, 8),
        ("value_head_size", 5, 8),
        ("feedforward_size", 7, 48),
        ("num_encoder_layers", 1, 2),
        ("num_decoder_layers", 3, 2),
        ("vocab_size", 5000, r"\d+"),
        ("gated_feedforward", False, True),
        ("tie_word_embeddings", True, False),
        ("positions", "sinusoidal", "relative"),
        ("type", "transformer", "t5heads"),
    ],
)
def test_a_key_that_contradicts_the_weights(tiny_checkpoint, key, wanted, stored):
    with pytest.raises(InputError, match=f"module.{key} is '?{wanted}'?, but .* have '?{stored}"):
        assemble(tiny_checkpoint, {key: wanted})


def test_the_same_inner_width_split_otherwise_is_a_contradiction(tiny_checkpoint):
    with pytest.raises(InputError, match="num_attention_heads is 4, but .* have 3"):
        assemble(tiny_checkpoint, {"num_attention_heads": 4, "attention_head_size": 6})


@pytest.mark.parametrize("block", [{"type": "gaussian"}, "gaussian"])
def test_another_attention_needs_random_weights(tiny_checkpoint, block):
    with pytest.raises(InputError, match="encoder_attention.type is 'gaussian'.*load_weights"):
        assemble(tiny_checkpoint, {"encoder_attention": block})


def test_dropout_may_change_and_sizes_may_be_repeated(tiny_checkpoint):
    keys = {"type": "t5heads", "dropout": 0.3, "hidden_size": 32, "value_head_size": 8}
    module, _ = assemble(tiny_checkpoint, keys)
    assert module.geometry.dropout == 0.3
    assert torch.equal(module.lm_head.weight, stored_tensors(tiny_checkpoint)["lm_head.weight"])


def test_module_can_correct_a_wrong_config(tiny_checkpoint, tmp_path):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy", d_kv=64)
    assert assemble(folder, {"attention_head_size": 8})[0].geometry.attention_head_size == 8


@pytest.mark.parametrize(
    "keys, message",
    [({"hiden_size": 32}, "Did you mean hidden_size"), ({"type": "default"}, "one of t5heads")],
)
def test_unknown_names(tiny_checkpoint, keys, message):
    with pytest.raises(InputError, match=message):
        assemble(tiny_checkpoint, keys)


def test_random_weights_take_their_sizes_from_the_config(tiny_checkpoint, tmp_path):
    folder = copy_checkpoint(tiny_checkpoint, tmp_path / "copy")
    (folder / "model.safetensors").unlink()
    module, _ = assemble(folder, {"attention_head_size": 5}, load_weights=False)
    assert module.geometry == assemble(tiny_checkpoint)[0].geometry.replace(attention_head_size=5)


@pytest.mark.parametrize(
    "module_type, config", [("t5heads", None), ("t5heads", "bert"), ("transformer", "t5")]
)
def test_random_weights_otherwise_follow_the_class_and_the_tokenizer(
    make_checkpoint, tmp_path, module_type, config
):
    folder = copy_checkpoint(make_checkpoint("madlad"), tmp_path / "copy", model_type=config)
    if config is None:
        (folder / "config.json").unlink()
    module, tokenizer = assemble(folder, {"type": module_type, **SMALL}, load_weights=False)
    geometry = module.geometry
    assert geometry.vocab_size == len(tokenizer)
    assert (geometry.pad_token_id, geometry.eos_token_id) == (1, 2)
    assert (geometry.num_encoder_layers, geometry.attention_head_size) == (6, 64)
    assert geometry.norm == {"t5heads": "rms", "transformer": "layer"}[module_type]


def test_weights_path_replaces_the_checkpoints_weights(tiny_checkpoint, tmp_path):
    tensors = {name: tensor * 2 for name, tensor in stored_tensors(tiny_checkpoint).items()}
    torch.save(tensors, tmp_path / "other.bin")
    module, _ = assemble(tiny_checkpoint, weights_path=tmp_path / "other.bin")
    assert torch.equal(module.lm_head.weight, tensors["lm_head.weight"])
    with pytest.raises(InputError, match="absent.bin does not exist"):
        assemble(tiny_checkpoint, weights_path=tmp_path / "absent.bin")


def with_fewer_rows(checkpoint, target, rows):
    tensors = stored_tensors(checkpoint)
    for name in ("shared.weight", "lm_head.weight"):
        tensors[name] = tensors[name][:rows].clone()
    return copy_checkpoint(checkpoint, target, tensors, vocab_size=rows)


def test_a_tokenizer_larger_than_the_embeddings(tiny_checkpoint, tmp_path):
    whole, tokenizer = assemble(tiny_checkpoint)
    size = len(tokenizer)
    folder = with_fewer_rows(tiny_checkpoint, tmp_path / "copy", 100)
    with pytest.raises(InputError, match=f"{size} tokens.*only 100.*vocab_size set to {size}"):
        assemble(folder)
    grown, _ = assemble(folder, {"vocab_size": size})
    assert grown.geometry.vocab_size == len(grown.lm_head.weight) == size
    assert torch.equal(grown.token_embeddings.weight[:100], whole.token_embeddings.weight[:100])
    assert torch.equal(grown.lm_head.weight, with_rows(whole.lm_head.weight[:100], size))
    assert assemble(folder, load_weights=False)[0].geometry.vocab_size == size


def test_sentinels_without_embeddings_are_only_a_warning(tiny_checkpoint, tmp_path, caplog):
    rows = min(assemble(tiny_checkpoint)[1].sentinel_ids)
    module, _ = assemble(with_fewer_rows(tiny_checkpoint, tmp_path / "copy", rows))
    assert module.geometry.vocab_size == rows
    assert "<extra_id_N>" in caplog.text
