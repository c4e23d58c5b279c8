import json

import pytest

from allennlp_t5heads.checkpoints import open_source, read_checkpoint
from allennlp_t5heads.checkpoints.inspection import inspect_source
from support.checkpoint_edits import copy_checkpoint
from support.checkpoints import FAMILIES, reference_model

MT5_SMALL = {
    "model_type": "mt5",
    "vocab_size": 250112,
    "d_model": 512,
    "d_kv": 64,
    "num_heads": 6,
    "d_ff": 1024,
    "num_layers": 8,
}
T5_11B = {"vocab_size": 32128, "d_model": 1024, "d_kv": 128, "num_heads": 128, "d_ff": 65536}


def inspect(model):
    with open_source(model, with_weights=False) as source:
        return inspect_source(source)


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_equal_those_of_transformers(make_checkpoint, family):
    folder = make_checkpoint(family)
    assert inspect(folder)["parameters"]["total"] == reference_model(folder).num_parameters()


@pytest.mark.parametrize(
    "config, total",
    [
        (MT5_SMALL, 300_176_768),
        ({**MT5_SMALL, "model_type": "umt5", "vocab_size": 256384}, 306_601_984),
        ({**T5_11B, "num_layers": 24}, 11_307_321_344),
    ],
)
def test_published_sizes_from_the_config_alone(tmp_path, config, total):
    config = {**config, "tie_word_embeddings": "model_type" not in config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = inspect(tmp_path)
    assert report["parameters"]["total"] == total
    memory = report["memory_bytes"]
    assert (memory["weights"], memory["training"]) == (4 * total, 16 * total)


def test_the_memory_of_mt5_small_by_hand(tmp_path, run_allennlp):
    (tmp_path / "config.json").write_text(json.dumps(MT5_SMALL))
    result = run_allennlp("t5heads", "inspect", tmp_path, "--processes", 16, "--json")
    memory, total, table = json.loads(result.stdout)["memory_bytes"], 300_176_768, 250_112 * 512
    small = 42 * 512 + 2 * 32 * 6  # the norms and the position biases
    block = 8 * 512 * 384 + 3 * 512 * 1024 + 3 * 512 + 32 * 6  # the decoder's first
    assert memory["predict"] == {
        "float32": 4 * total + 2 * table,
        "bfloat16": 2 * total + 2 * small,
        "int8": total + 3 * small + 7 * table,
    }
    entries = 8 * 4 * 384
    assert memory["cache"] == {"float32": 4 * entries, "bfloat16": 2 * entries, "int8": 2 * entries}
    sharded = {"16": total + table // 2 + 24 * block}
    train = {"alone": 16 * total, "replicated": 20 * total, "sharded": sharded}
    assert memory["train"] == {"float32": train, "bfloat16": train}
    adapters, merged = 48 * 8 * (512 + 384), 48 * 512 * 384
    state = 2 * total + 2 * small + 16 * adapters
    assert memory["lora"]["bfloat16"] == {
        "alone": state + 2 * merged,
        "replicated": state + 2 * merged + 4 * adapters,
        "sharded": {"16": state // 16 + 6 * block},
    }


@pytest.mark.parametrize("family", ["t5", "umt5"])
def test_bfloat16_is_counted_as_it_is_held(make_checkpoint, family):
    module = read_checkpoint(make_checkpoint(family)).build(precision="bfloat16")
    held = sum(weight.numel() * weight.element_size() for weight in module.parameters())
    assert inspect(make_checkpoint(family))["memory_bytes"]["predict"]["bfloat16"] == held


def test_the_report_says_why_stock_allennlp_fails(tmp_path, run_allennlp):
    (tmp_path / "config.json").write_text(json.dumps(MT5_SMALL))
    text = run_allennlp("t5heads", "inspect", tmp_path).stdout
    assert "6 of size 64 (values 64), inner width 384; they do not divide" in text
    assert "256,114,688 (85%)" in text and "4.8 GB" in text
    assert "cannot load it" in text and "(512) is not a multiple" in text
    assert "scales the decoder's output" in text


def test_stock_allennlp_loads_an_original_t5(make_checkpoint, tmp_path):
    folder = copy_checkpoint(make_checkpoint("t5"), tmp_path / "copy", form="bin")
    (folder / "pytorch_model.bin").write_bytes(b"never read")
    assert inspect(folder)["stock_allennlp"] == {
        "loads": True,
        "obstacles": [],
        "silent_errors": [],
    }


def test_an_archives_weights_are_not_unpacked(tiny_archive, tiny_checkpoint, run_allennlp):
    report = json.loads(run_allennlp("t5heads", "inspect", tiny_archive, "--json").stdout)
    assert report["parameters"] == inspect(tiny_checkpoint)["parameters"]
    with open_source(tiny_archive, with_weights=False) as source:
        assert not source.location.has("weights.th")
