"""The base of an adapter or a LoRA run is an input, and is never named from the root."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.checkpoints.location import portable_name
from support.checkpoint_edits import copy_checkpoint
from support.runs import trained

pytest.importorskip("peft")


@pytest.fixture(scope="module")
def home(tiny_checkpoint, pairs_file, run_allennlp, tmp_path_factory):
    """A folder with a base, a LoRA run on it, and that run's adapter."""
    home = tmp_path_factory.mktemp("bases")
    base = copy_checkpoint(tiny_checkpoint, home / "base")
    shutil.copy(pairs_file, home / "pairs.tsv")
    (home / "in.jsonl").write_text('{"source": "Hello"}\n')
    keys = {"model.lora": {"rank": 2}, "model.metrics": [], "trainer.num_epochs": 1}
    run = trained(home / "run", base, pairs_file, {**keys, "trainer.callbacks": []})
    run_allennlp("t5heads", "export", run / "model.tar.gz", home / "adapter", "--adapter")
    return home


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("model", ["run", "adapter"])
@pytest.mark.parametrize(
    "command",
    [
        "t5heads export MODEL base --force",
        "t5heads export MODEL base --adapter --force",
        "t5heads add-tokens MODEL base --tokens <sep> --force",
        "t5heads trim MODEL base --data pairs.tsv --force",
        "t5heads import MODEL base/model.safetensors --force",
        "t5heads resize MODEL base/model.safetensors --data pairs.tsv --head-size 4 --force",
        "t5heads generate MODEL pairs.tsv --output base/config.json --force",
        "t5heads score MODEL pairs.tsv --output base/config.json --force",
        "predict MODEL in.jsonl --output-file base/config.json",
        "evaluate MODEL pairs.tsv --output-file base/config.json",
        'train run/config.json -s base --force -o {"model.model_name":"MODEL",'
        '"dataset_reader.model_name":"MODEL"}',
    ],
)
def test_no_command_replaces_the_base(home, run_allennlp, monkeypatch, tmp_path, command, model):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    before = contents(Path("base"))
    result = run_allennlp(*command.replace("MODEL", model).split())
    assert result.returncode == 1 and " input" in result.stderr.splitlines()[-1]
    assert contents(Path("base")) == before


@pytest.mark.parametrize("key", ["model_name", "weights_path"])
def test_the_base_of_a_base_and_its_weights_are_inputs(
    home, run_allennlp, tiny_checkpoint, monkeypatch, tmp_path, key
):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    keys = {"model.lora": {"rank": 2}, "model.metrics": [], "trainer.callbacks": []}
    keys[f"model.{key}"] = "adapter" if key == "model_name" else "base/model.safetensors"
    trained("second", tiny_checkpoint, "pairs.tsv", {**keys, "trainer.num_epochs": 1})
    before, anew = contents(Path("base")), json.dumps({"model.model_name": "second"})
    for command in "t5heads export second base", "train second/config.json -s base -o":
        result = run_allennlp(*command.split(), *[anew] * command.endswith("-o"), "--force")
        assert "another input" in result.stderr and contents(Path("base")) == before


def test_what_is_shared_never_names_the_user_and_the_run_still_finds_its_base(
    home, run_allennlp, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    shutil.copytree(home / "base", "someone/base")
    keys = {"model.lora": {"rank": 2}, "model.metrics": [], "trainer.callbacks": []}
    trained("run", "someone/base", home / "pairs.tsv", {**keys, "trainer.num_epochs": 1})
    result = run_allennlp("t5heads", "export", "run", "adapter", "--adapter")
    assert "names its base ./base" in result.stderr
    assert not any(b"someone" in content for content in contents(Path("adapter")).values())


def test_no_absolute_path_is_stored(home, tmp_path_factory):
    stored = {**contents(home / "adapter"), **contents(home / "run" / "vocabulary")}
    stored["archive"] = (home / "run" / "model.tar.gz").read_bytes()
    root = str(tmp_path_factory.getbasetemp().parent).encode()
    assert [name for name in stored if root in stored[name]] == []
    assert portable_name("/home/me/base", Path("/srv/run")) == "./base"


def test_the_base_is_found_after_a_move(home, tmp_path):
    expected = read_checkpoint(home / "run" / "model.tar.gz").weights
    together = shutil.copytree(home, tmp_path / "together")
    alone = shutil.copytree(home / "run", tmp_path / "alone")
    for name, base in [
        (together / "run", together),
        (together / "adapter", together),
        (alone, home),
    ]:
        checkpoint = read_checkpoint(name)
        torch.testing.assert_close(checkpoint.weights, expected)
        assert str(base / "base") in checkpoint.inputs


def test_bases_in_a_circle_are_named(run_allennlp, tmp_path):
    for name, base in (("one", "../two"), ("two", "../one")):
        (tmp_path / name).mkdir()
        settings = json.dumps({"base_model_name_or_path": base})
        (tmp_path / name / "adapter_config.json").write_text(settings)
    assert "names itself" in run_allennlp("t5heads", "inspect", tmp_path / "one").stderr
