"""No command, stock or ours, destroys an input or an earlier output, or hides a broken model."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.compat.serialization import load_tensors

LINE = '{"source": "Hello"}\n'
PARALLEL = json.dumps(
    {"dataset_reader.source_suffix": ".en", "dataset_reader.target_suffix": ".de"}
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, tiny_archive, pairs_file):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_archive.parent, "run", ignore=shutil.ignore_patterns("*_state_*"))
    shutil.copy(tiny_archive, "m.tar.gz")
    shutil.copy(pairs_file, "test.tsv")
    Path("in.jsonl").write_text(LINE * 3)
    for name in ("par.en", "par.de", "old.out"):
        Path(name).write_text("Hello\n")
    Path("link.tsv").symlink_to("test.tsv")


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def fails_and_changes_nothing(run_allennlp, *arguments):
    before = contents()
    result = run_allennlp(*arguments)
    assert result.returncode == 1 and contents() == before
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            "evaluate m.tar.gz test.tsv --output-file test.tsv", marks=pytest.mark.classic
        ),
        "evaluate m.tar.gz test.tsv --predictions-output-file link.tsv",
        "evaluate m.tar.gz link.tsv,test.tsv --output-file new.json,m.tar.gz",
        "evaluate run test.tsv --output-file run/config.json",
        "predict m.tar.gz in.jsonl --output-file m.tar.gz",
        "predict m.tar.gz in.jsonl --output-file in.jsonl",
        "predict m.tar.gz in.jsonl --weights-file run/best.th --output-file run/best.th",
        "predict m.tar.gz par --use-dataset-reader --output-file par.en -o PARALLEL",
        "predict m.tar.gz par --use-dataset-reader --output-file par.de -o PARALLEL",
        "t5heads generate m.tar.gz par.en --force --output par.en",
        "t5heads generate m.tar.gz par.en --force --output m.tar.gz",
        "t5heads generate run par.en --force --output run/best.th",
    ],
)
def test_an_input_cannot_be_the_output(run_allennlp, command):
    arguments = [PARALLEL if word == "PARALLEL" else word for word in command.split()]
    assert "is an input of this command" in fails_and_changes_nothing(run_allennlp, *arguments)


@pytest.mark.parametrize("command", ["train", "find-lr"])
@pytest.mark.parametrize("key", ["model.model_name", "train_data_path"])
def test_force_does_not_delete_a_folder_with_an_input(run_allennlp, command, key):
    overrides = json.dumps({key: "run/model.tar.gz"})
    arguments = [command, "run/config.json", "-s", "run", "--force", "-o", overrides]
    assert "run/model.tar.gz" in fails_and_changes_nothing(run_allennlp, *arguments)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("predict m.tar.gz typo.jsonl", "typo.jsonl"),
        ("predict m.tar.gz test.tsv", "test.tsv, line 1"),
        ("predict m.tar.gz in.jsonl --batch-size 0", "at least 1"),
        ("evaluate m.tar.gz test.tsv --batch-size -2", "at least 1"),
        ("evaluate m.tar.gz typo.tsv", "typo.tsv"),
        ("evaluate m.tar.gz test.tsv --predictions-output-file old.out", "same name"),
        ("evaluate m.tar.gz test.tsv,link.tsv", "one name for each"),
    ],
)
def test_a_mistake_leaves_the_old_output(run_allennlp, command, cause):
    arguments = [*command.split(), "--output-file", "old.out"]
    assert cause in fails_and_changes_nothing(run_allennlp, *arguments)


@pytest.mark.classic
def test_a_stopped_predict_keeps_its_work_under_another_name(run_allennlp, monkeypatch):
    answers = iter([{"n": 1}, {"n": 2}])

    def predict_json(self, line):
        assert Path("old.out").read_text() == "Hello\n"  # what a kill would leave
        return next(answers, None) or signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(T5HeadsPredictor, "predict_json", predict_json)
    flags = ["--output-file", "old.out", "--batch-size", 1]
    result = run_allennlp("predict", "m.tar.gz", "in.jsonl", *flags)
    assert result.returncode == 130 and "old.out.partial" in result.stderr
    assert Path("old.out").read_text() == "Hello\n"
    assert Path("old.out.partial").read_text() == '{"n": 1}\n{"n": 2}\n'
    assert not list(Path().glob(".partial-*"))


def test_an_old_output_is_replaced_through_a_link_and_a_device_is_written_to(run_allennlp):
    Path("latest.out").symlink_to("old.out")
    for name in ("latest.out", os.devnull):
        assert run_allennlp("predict", "run", "in.jsonl", "--output-file", name).returncode == 0
    assert Path("old.out").read_text().count("predicted_text") == 3


@pytest.mark.classic
@pytest.mark.parametrize("command, data", [("predict", "in.jsonl"), ("evaluate", "test.tsv")])
def test_a_damaged_archive_is_refused(run_allennlp, command, data):
    with open("m.tar.gz", "r+b") as archive:
        archive.seek(os.path.getsize("m.tar.gz") // 3)
        archive.write(b"\xff" * 4096)
    assert "damaged" in fails_and_changes_nothing(run_allennlp, command, "m.tar.gz", data)


@pytest.mark.parametrize("command", ["predict", "evaluate", "t5heads generate"])
def test_a_weight_that_is_not_a_number_is_named(run_allennlp, command):
    weights = load_tensors("run/best.th")
    weights["t5.decoder.final_layer_norm.weight"][0] = float("nan")
    torch.save(weights, "run/best.th")
    os.remove("run/model.tar.gz")
    message = fails_and_changes_nothing(run_allennlp, *command.split(), "run", "in.jsonl")
    assert "decoder.final_layer_norm.weight" in message


@pytest.mark.classic
def test_a_file_that_finds_no_room_is_named(run_allennlp):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    overrides = json.dumps({"trainer.checkpointer": {"type": "t5heads"}})
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run/best.th") * 3 // 2, limits[1]))
    try:
        result = run_allennlp("train", "run/config.json", "-s", "new", "-o", overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "new/training_state_e1_b0.th could not be written" in result.stderr.splitlines()[-1]
