"""No command, stock or ours, destroys an input or an earlier output, or hides a broken model."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import matplotlib
import pytest
import torch
from allennlp.common import Params
from allennlp.data import Vocabulary

from allennlp_t5heads import files
from allennlp_t5heads.compat.serialization import load_tensors
from support.commands import start_allennlp

CACHE = matplotlib.get_cachedir()  # It stays where it is when a test moves HOME.
LINE = '{"source": "Hello"}\n'
PARALLEL = json.dumps(
    {"dataset_reader.source_suffix": ".en", "dataset_reader.target_suffix": ".de"}
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, tiny_archive, pairs_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MPLCONFIGDIR", CACHE)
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
        "evaluate m.tar.gz test.tsv --output-file test.tsv",
        "evaluate m.tar.gz test.tsv --predictions-output-file link.tsv",
        "evaluate m.tar.gz link.tsv,test.tsv --output-file new.json,m.tar.gz",
        "evaluate run test.tsv --output-file run/config.json",
        "predict m.tar.gz in.jsonl --output-file m.tar.gz",
        "predict m.tar.gz in.jsonl --output-file in.jsonl",
        "predict m.tar.gz in.jsonl --weights-file run/best.th --output-file run/best.th",
        "predict m.tar.gz par --use-dataset-reader --output-file par.en -o PARALLEL",
        "predict m.tar.gz par --use-dataset-reader --output-file par.de -o PARALLEL",
        'build-vocab run/config.json m.tar.gz --force -o {"model.model_name":"m.tar.gz"}',
        "t5heads generate m.tar.gz par.en --force --output par.en",
        "t5heads generate m.tar.gz par.en --force --output m.tar.gz",
        "t5heads generate run par.en --force --output run/best.th",
        "t5heads import ~/m.tar.gz m.tar.gz --force",
        "t5heads import m.tar.gz ~/m.tar.gz --force",
        "t5heads generate run par.en --force --output=~/par.en",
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
    "command",
    [
        "t5heads score run par.en --output par.de --force",
        "t5heads score run par --output par.de --force",
        "t5heads heads run par --plot plot.png --force",
        "t5heads prune run par.de --data par --fraction 0.2 --force",
    ],
)
def test_data_is_found_as_the_models_reader_finds_it(run_allennlp, command):
    config = json.loads(Path("run/config.json").read_text())
    config["dataset_reader"].update(source_suffix=".en", target_suffix=".de")
    Path("run/config.json").write_text(json.dumps(config))
    Path("plot.png").symlink_to("par.de")
    assert "is an input" in fails_and_changes_nothing(run_allennlp, *command.split())


SUFFIXES = '"source_suffix":"eng","target_suffix":"deu"'


@pytest.mark.parametrize(
    "command",
    [
        f"t5heads shrink run out --data out/corpus --reader {{{SUFFIXES}}} --minutes 1 --speedup 2",
        'train run/config.json -s out -o {"validation_data_path":"out/corpus/",'
        f'"validation_dataset_reader":{{{SUFFIXES}}}}}',
        'train run/config.json -s out -o {"train_data_path":"out/link.tsv"}',
        'train run/config.json -s ~/out -o {"train_data_path":"out/up/test.tsv"}',
        'train run/config.json -s out -o {"model.model_name":"view"}',
        "t5heads export view out",
        't5heads shrink run out --data test.tsv --minutes 1 --speedup 2 -o {"path":"out/link.tsv"}',
        "find-lr run/config.json -s run",
    ],
)
def test_force_deletes_no_input_however_it_is_reached(run_allennlp, tiny_checkpoint, command):
    shutil.copytree(tiny_checkpoint, "out")
    Path("view").mkdir()
    for file in Path("out").iterdir():
        Path("view", file.name).symlink_to(file.resolve())
    Path("out/link.tsv").symlink_to("../test.tsv")
    Path("out/up").symlink_to("..")
    Path("out/corpus").mkdir()
    for name in ("eng", "deu"):
        shutil.copy("par.en", f"out/corpus/{name}")
    assert "another input" in fails_and_changes_nothing(run_allennlp, *command.split(), "--force")


@pytest.mark.parametrize(
    "command", ["predict run - --output-file", "t5heads generate run - --output"]
)
def test_standard_input_is_an_input(allennlp_command, command):
    with open("in.jsonl") as lines:
        result = allennlp_command(*command.split(), "in.jsonl", stdin=lines, input=None)
    assert "is an input" in result.stderr and Path("in.jsonl").read_text() == LINE * 3


def test_a_stem_may_share_its_name_with_the_run(run_allennlp):
    Path("par").mkdir()
    stems = {"train_data_path": "par", "validation_data_path": "par", **json.loads(PARALLEL)}
    result = run_allennlp(
        "train", "run/config.json", "-s", "par", "--force", "-o", json.dumps(stems)
    )
    assert result.returncode == 0, result.stderr


def test_a_write_protected_output_stays(run_allennlp):
    Path("old.out").chmod(0o444)
    arguments = "predict run in.jsonl --output-file old.out".split()
    assert "write-protected" in fails_and_changes_nothing(run_allennlp, *arguments)


def test_force_does_not_delete_the_base_of_the_model(run_allennlp, tiny_config):
    pytest.importorskip("peft")
    config = tiny_config(Path(), model_name="run", lora={"rank": 2}, metrics=[])
    assert run_allennlp("train", config, "-s", "lora").returncode == 0
    arguments = ["train", tiny_config(Path(), model_name="lora"), "-s", "run", "--force"]
    assert "another input" in run_allennlp(*arguments).stderr and Path("run/best.th").exists()


@pytest.mark.parametrize(
    "command, cause",
    [
        ("predict m.tar.gz typo.jsonl", "typo.jsonl"),
        ("predict m.tar.gz par.en", "par.en, line 1"),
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


@pytest.mark.parametrize(
    "command, theirs",
    [
        ("t5heads generate run par.en --output out", "out"),
        ("t5heads generate run par.en --force --output out", "out/notes.txt"),
        ("predict run in.jsonl --output-file old.out", "old.out"),
        ("evaluate run test.tsv --output-file out", "out"),
        ("build-vocab run/config.json out.tar.gz", "out.tar.gz"),
        ("t5heads import run out", "out"),
        ("t5heads export run out", "out/config.json"),
        ("t5heads export run out --force", "out/notes.txt"),
        ("t5heads export run out --force", "out"),
    ],
)
def test_what_appears_meanwhile_is_kept_and_so_is_the_result(
    run_allennlp, monkeypatch, command, theirs
):
    staging_area, output = files._staging_area, Path(theirs).parts[0]

    def with_a_rival(path):
        if path.name == output:
            Path(theirs).parent.mkdir(exist_ok=True)
            Path(theirs).write_text("theirs")
        return staging_area(path)

    monkeypatch.setattr(files, "_staging_area", with_a_rival)
    result = run_allennlp(*command.split())
    assert result.returncode == 1 and f"{output}.new" in result.stderr.splitlines()[-1]
    assert Path(theirs).read_text() == "theirs" and os.path.getsize(f"{output}.new")


@pytest.mark.parametrize(
    "command, number",
    [
        ("t5heads generate run many.txt --force --output", signal.SIGHUP),
        ("t5heads generate run many.txt --force --output", signal.SIGTERM),
        ("predict run many.jsonl --silent --output-file", signal.SIGHUP),
        ("predict run many.jsonl --silent --output-file", signal.SIGINT),
        ("evaluate run many.tsv --predictions-output-file", signal.SIGTERM),
    ],
)
def test_a_stopped_command_keeps_its_finished_lines_under_another_name(command, number):
    Path("many.txt").write_text("Hello\n" * 20_000)
    Path("many.tsv").write_text("Hello\tHallo\n" * 2_000)
    Path("many.jsonl").write_text(LINE * 20_000)
    with start_allennlp(*command.split(), "old.out", "--batch-size", 2) as process:
        while not any(file.stat().st_size for file in Path().glob(".partial-*/old.out")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        if number == signal.SIGHUP:
            process.stderr.close()  # The terminal has gone.
        process.send_signal(number)
        process.wait()
    assert process.returncode == 128 + number and Path("old.out").read_text() == "Hello\n"
    *lines, rest = Path("old.out.partial").read_text().split("\n")
    assert lines and not rest and not list(Path().glob(".partial-*"))


def test_build_vocab_replaces_its_archive_only_with_force(run_allennlp):
    Path("tags.txt").write_text("big###A dog###N\n")
    keys = {"dataset_reader": "sequence_tagging", "data_loader": {"batch_size": 1}}
    Path("tags.json").write_text(json.dumps({**keys, "train_data_path": "tags.txt"}))
    command = ["build-vocab", "tags.json", "m.tar.gz"]
    assert "--force" in fails_and_changes_nothing(run_allennlp, *command)
    block = json.loads(run_allennlp(*command, "--force").stdout.splitlines()[-1])
    vocabulary = Vocabulary.from_params(Params(block))
    assert vocabulary.get_token_to_index_vocabulary("labels") == {"A": 0, "N": 1}


def test_an_old_output_is_replaced_through_a_link_and_a_device_is_written_to(run_allennlp):
    Path("latest.out").symlink_to("old.out")
    for name in ("latest.out", os.devnull):
        assert run_allennlp("predict", "run", "in.jsonl", "--output-file", name).returncode == 0
    assert Path("old.out").read_text().count("predicted_text") == 3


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


def test_a_file_that_finds_no_room_is_named(run_allennlp):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    overrides = json.dumps({"trainer.checkpointer": {"type": "t5heads"}})
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run/best.th") * 3 // 2, limits[1]))
    try:
        result = run_allennlp("train", "run/config.json", "-s", "new", "-o", overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "new/training_state_e1_b0.th could not be written" in result.stderr.splitlines()[-1]
