import json

import pytest

from allennlp_t5heads.checkpoints import open_source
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
    assert report["memory_bytes"] == {"weights": 4 * total, "training": 16 * total}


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
