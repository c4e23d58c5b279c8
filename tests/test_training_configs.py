import json
import math
import shutil
from inspect import signature

import pytest
import torch
from allennlp.common import Params
from allennlp.nn.beam_search import BeamSearch

from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.t5_module import TransformerModule
from support.runs import CONFIGS, metrics_of, trained
from support.texts import PAIRS

# Those for several processes are tested in training/test_distributed.py and test_sharding.py.
NAMES = sorted({file.stem for file in CONFIGS.glob("*.jsonnet")} - {"distributed", "mt5_xl"})
FAMILIES = {"mt5_small": "mt5", "byt5_small": "byt5", "finetune": "umt5", "text_to_json": "mt5"}
VARIABLES = {"MODEL": "m", "TOKENIZER": "t", "DATA": "d", "HEADS": "4", "KEY_SIZE": "128"}
SHRUNK = {
    "model.module.hidden_size": 16,
    "model.module.feedforward_size": 16,
    "model.module.num_encoder_layers": 1,
    "model.module.num_decoder_layers": 1,
}


def read(file, **variables):
    variables = {"TRAIN": "train.tsv", "DEV": "dev.tsv", **VARIABLES, **variables}
    return Params.from_file(file, ext_vars=variables).as_dict(quiet=True)


def shipped(name, **variables):
    return read(CONFIGS / f"{name}.jsonnet", **variables)


def called_with(arguments, folder):
    library = json.dumps(str(CONFIGS / "t5heads.libsonnet"))
    (folder / "mine.jsonnet").write_text(f"(import {library})(model='m', {arguments})")
    return read(folder / "mine.jsonnet")


def data_for(reader, folder, pairs_file):
    """Files in the form that a shipped config's reader expects."""
    if "source_suffix" in reader or "parts" in reader:
        for corpus in ("multi30k", "tatoeba"):
            (folder / corpus).mkdir()
        for split, dev in (("train", "train"), ("val", "dev")):
            shutil.copy(pairs_file, folder / "tatoeba" / f"{dev}.tsv")
            for suffix, texts in zip(("en", "de"), zip(*PAIRS)):
                (folder / "multi30k" / f"{split}.{suffix}").write_text("\n".join(texts), "utf-8")
        return folder / "multi30k" / "train"
    if "span_corruption" in reader:
        (folder / "text.txt").write_text("\n".join(source for source, _ in PAIRS * 20), "utf-8")
        return folder / "text.txt"
    if "target_labels" in reader:
        rows = [f'"{source}",card_arrival\n' for source, _ in PAIRS]
        (folder / "intents.csv").write_text("".join(["text,category\n", *rows]), "utf-8")
        return folder / "intents.csv"
    if "source_template" in reader:
        paragraphs = [
            {"context": text, "qas": [{"id": text, "question": text, "answers": [{"text": text}]}]}
            for text, _ in PAIRS
        ]
        squad = {"data": [{"title": "Pairs", "paragraphs": paragraphs}]}
        (folder / "squad.json").write_text(json.dumps(squad), "utf-8")
        return folder / "squad.json"
    return pairs_file


@pytest.mark.parametrize("name", NAMES)
def test_each_config_trains(name, tmp_path, make_checkpoint, pairs_file, monkeypatch):
    for variable, value in {**VARIABLES, "DATA": str(tmp_path)}.items():
        monkeypatch.setenv(variable, value)
    config = shipped(name)
    data = data_for(config["dataset_reader"], tmp_path, pairs_file)
    overrides = {"trainer.num_epochs": 2, "data_loader.batches_per_epoch": 2}
    if not config["model"]["load_weights"]:
        overrides.update(SHRUNK)
    model = make_checkpoint(FAMILIES.get(name, "t5_v1_1"))

    run = trained(tmp_path / "run", model, data, overrides, config=name)

    first = json.loads((run / "metrics_epoch_0.json").read_text())
    assert metrics_of(run)["validation_perplexity"] < first["validation_perplexity"] < math.inf
    assert (run / "model.tar.gz").is_file()
    assert list(run.glob("log/train/events.*"))


def test_a_lazy_loader_trains_with_a_shipped_config(tmp_path, tiny_checkpoint, pairs_file):
    overrides = {"data_loader.max_instances_in_memory": 8, "model.metrics": []}
    run = trained(tmp_path / "run", tiny_checkpoint, pairs_file, overrides)

    assert "then stays constant" in (run / "out.log").read_text()
    first, last = (load_tensors(run / f"model_state_e{epoch}_b0.th") for epoch in (1, 3))
    assert not torch.equal(first["t5.lm_head.weight"], last["t5.lm_head.weight"])


@pytest.mark.parametrize("name", [*NAMES, "distributed", "mt5_xl"])
def test_evaluating_an_archive_would_see_every_row_in_order(name):
    config = shipped(name)
    assert config["validation_data_loader"].keys() == {"batch_size", "shuffle"}
    assert config["validation_data_loader"]["shuffle"] is False
    assert "max_instances" not in config["dataset_reader"]


def test_the_heads_from_scratch_do_not_divide_the_width():
    module = shipped("from_scratch")["model"]["module"]
    assert module["hidden_size"] % module["num_attention_heads"]


@pytest.mark.parametrize(
    "name, heads, key_size, parameters",
    [
        ("transformer_base", 8, 64, 63_082_496),
        ("head_ablation", 1, 512, 63_082_496),
        ("head_ablation", 32, 16, 63_082_496),
        ("head_ablation", 8, 16, 55_990_784),
        ("head_ablation", 8, 32, 58_354_688),
        ("transformer_big", 16, 64, 214_245_376),
    ],
)
def test_the_papers_models_have_their_sizes(name, heads, key_size, parameters):
    keys = shipped(name, HEADS=str(heads), KEY_SIZE=str(key_size))["model"]["module"]
    assert keys.pop("type") == "transformer"
    assert (keys["num_attention_heads"], keys["attention_head_size"]) == (heads, key_size)
    module = TransformerModule(initialize=False, vocab_size=37_000, **keys)
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters


def test_one_argument_sets_every_place_that_needs_it(tmp_path):
    config = called_with("prefix='p: ', epochs=7, rate=0.5, device=1", tmp_path)
    assert config["dataset_reader"]["model_name"] == config["model"]["model_name"] == "m"
    assert config["dataset_reader"]["source_prefix"] == "p: "
    trainer = config["trainer"]
    assert (trainer["num_epochs"], trainer["optimizer"]["lr"], trainer["cuda_device"]) == (
        7,
        0.5,
        1,
    )


@pytest.mark.parametrize(
    "arguments, message",
    [("device=[0, 1]", "batch_size")],
)
def test_settings_that_would_fail_later_are_refused(arguments, message, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        called_with(arguments, tmp_path)


def test_the_reference_names_every_key():
    reference = (CONFIGS.parent / "docs" / "configuration.md").read_text(encoding="utf-8")
    keys = {
        key for cls in (T5HeadsModel, Geometry, BeamSearch) for key in signature(cls).parameters
    }
    keys -= {"vocab", "kwargs", "saved_weights", "predicts_on", "end_index"}  # no config keys
    assert [key for key in keys if f"`{key}`" not in reference] == []
