"""The task goes with the model: from older formats, through every verb, to transformers."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.checkpoints import read_checkpoint, read_task, write_folder
from allennlp_t5heads.task import Task
from support.checkpoint_edits import copy_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARCHIVE = FIXTURES / "format_2" / "model.tar.gz"
EXPECTED = json.loads((FIXTURES / "format_2" / "expected.json").read_text(encoding="utf-8"))
MATCH = {
    "source_prefix": "is it ",
    "source_template": "{english} is {german}",
    "target_labels": {"0": "nein", "1": "ist so"},
}
TASK = Task(
    source_prefix="de: ",
    source_max_tokens=512,
    target_max_tokens=20,
    split="none",
    parts={"de": {}, "match": MATCH},
)
RETRAINED = TASK.updated({"parts": {"match": {"numeric_labels": True}}})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The run folder of format 2, with its data in the working directory."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(FIXTURES / "format_2" / "run.tar.gz") as packed:
        packed.extractall(tmp_path)
    for name in ("de.tsv", "match.jsonl"):
        shutil.move(f"run/{name}", name)
    Path("in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in EXPECTED["records"]))


@pytest.fixture
def run(run_allennlp):
    def succeed(*words):
        result = run_allennlp(*words)
        assert result.returncode == 0, result.stderr[-2000:]
        return result

    return succeed


@pytest.fixture
def answers(run):
    def predicted(model, key="predicted_text"):
        run("predict", model, "in.jsonl", "--output-file", "out.jsonl")
        return [json.loads(line)[key] for line in Path("out.jsonl").read_text().splitlines()]

    return predicted


def train_from(run, base, **model):
    """A run whose config says nothing of the task."""
    config = json.loads(Path("run/config.json").read_text())
    parts = {"match": {"target_field": "match"}}
    config["dataset_reader"] = {"type": "t5heads", "model_name": str(base), "parts": parts}
    config["model"].update(model_name=str(base), **model)
    config["data_loader"]["batches_per_epoch"] = 1
    config["trainer"]["optimizer"]["lr"] = 1e-4
    Path("new.json").write_text(json.dumps(config))
    run("train", "new.json", "-s", "new")


@pytest.mark.parametrize("model", [ARCHIVE, "run"])
def test_format_2_opens_with_its_task(answers, model):
    assert read_task(model) == TASK
    assert answers(model) == EXPECTED["predictions"]
    assert answers(model, "predicted_log_probs") == pytest.approx(EXPECTED["scores"], abs=1e-4)


def test_format_1_opens_with_its_task():
    task = read_task(FIXTURES / "format_1" / "model.tar.gz")
    assert task == Task("de: ", source_max_tokens=512, target_max_tokens=512, split="none")


def test_a_run_of_format_2_recovers_with_its_task(run, answers):
    run("train", "run/config.json", "-s", "run", "--recover", "-o", '{"trainer.num_epochs": 2}')
    assert json.loads(Path("run/metrics.json").read_text())["epoch"] == 1
    assert read_task("run") == read_task("run/model.tar.gz") == RETRAINED
    assert answers("run/model.tar.gz") == EXPECTED["predictions"]


@pytest.mark.parametrize(
    "command",
    [
        "import run new.tar.gz",
        "export run new",
        "average run new.tar.gz --last 1",
        "add-tokens run new --tokens <sep>",
        "add-tokens run new.tar.gz --tokens <sep>",
    ],
)
def test_a_verb_keeps_the_task(run, answers, command):
    run("t5heads", *command.split())
    shutil.rmtree("run")
    assert read_task(command.split()[2]) == TASK
    assert answers(command.split()[2]) == EXPECTED["predictions"]


def test_surgery_keeps_the_task(run):
    data = json.dumps({"de": "de.tsv", "match": "match.jsonl"})
    run("t5heads", "resize", "run", "new.tar.gz", "--head-size", 3, "--data", data)
    assert read_task("new.tar.gz") == TASK


@pytest.mark.parametrize("base", [ARCHIVE, "exported"])
def test_a_new_run_keeps_the_task(run, answers, base):
    run("t5heads", "export", ARCHIVE, "exported")
    train_from(run, base)
    shutil.rmtree("exported")
    assert read_task("new") == read_task("new/model.tar.gz") == RETRAINED
    assert json.loads(Path("new/metrics.json").read_text())["training_loss"] < 0.1
    assert answers("new/model.tar.gz") == EXPECTED["predictions"]


@pytest.mark.parametrize("kind", ["t5heads", "from_archive"])
def test_a_reader_of_another_model_cannot_drop_the_task(run_allennlp, tiny_config, tmp_path, kind):
    key = "archive_file" if kind == "from_archive" else "model_name"
    model = json.dumps({"model": {"type": kind, key: str(ARCHIVE)}})
    result = run_allennlp("train", tiny_config(tmp_path), "-s", "new", "-o", model)
    assert "drop the `source_prefix`" in result.stderr and "reader.model_name" in result.stderr


def test_a_prefix_replaces_that_of_the_part_beside_it(run):
    def found(*flags):
        return run("t5heads", "generate", ARCHIVE, "in.txt", "--json", *flags).stdout

    Path("in.txt").write_text("a is b\n")
    own, same, other = (
        ["--part", "match", *flag] for flag in ([], ["--prefix=is it "], ["--prefix="])
    )
    assert found(*own) == found(*same) != found(*other)


def test_import_replaces_only_the_prefix(run):
    run("t5heads", "import", ARCHIVE, "new.tar.gz", "--prefix", "")
    assert read_task("new.tar.gz") == TASK.updated({"source_prefix": ""})


def test_inspect_shows_the_task(run, tiny_checkpoint):
    report = json.loads(run("t5heads", "inspect", ARCHIVE, "--json").stdout)
    assert report["task"] == TASK.to_json()
    text = " ".join(run("t5heads", "inspect", ARCHIVE).stdout.split())
    assert 'source_prefix "de: "' in text and f"part match {json.dumps(MATCH)}" in text
    assert "none: a source is read as it is" in run("t5heads", "inspect", tiny_checkpoint).stdout


def answers_of_the_card(folder, records=None):
    """What the card's example prints, with each of `records` in place of its own."""
    (code,) = re.findall(
        r"^```python\n(.*?)^```$", Path(folder, "README.md").read_text(), re.M | re.S
    )
    setup, *examples = re.split(r"^record = ", code, flags=re.M)
    printed = []
    names = {"print": printed.append}
    exec(setup, names)
    for record in records:
        (steps,) = [
            steps
            for own, steps in (example.split("\n", 1) for example in examples)
            if eval(own).keys() == record.keys() - {"part"}
        ]
        exec(steps, {**names, "record": record})
    return printed


def test_the_cards_example_gives_our_answers_in_transformers(run):
    run("t5heads", "export", ARCHIVE, "exported")
    assert answers_of_the_card("exported", EXPECTED["records"]) == EXPECTED["predictions"]


@pytest.mark.parametrize("keys", [{}, {"source_max_tokens": 9}, {"target_labels": ["a b", "the"]}])
def test_the_card_follows_our_defaults_and_keeps_texts_as_texts(tiny_checkpoint, keys):
    base = copy_checkpoint(tiny_checkpoint, Path("base"))
    (base / "generation_config.json").write_text('{"repetition_penalty": 9.0, "max_length": 3}')
    task = Task().updated({"source_prefix": "'\"\n```\n{x} ", **keys})
    checkpoint = read_checkpoint(base).replace(task=task)
    checkpoint.config["model"]["beam_search"].update(beam_size=1, max_steps=6)
    write_folder(checkpoint, "exported")
    records = [{"source": "The house is small."}, {"source": "Good morning."}]
    assert answers_of_the_card("exported", records) == T5HeadsPredictor.load("exported").generate(
        records
    )


@pytest.mark.parametrize(
    "source, writes_them, shown", [("a <extra_id_0>", False, 2), ("a", True, 2), ("a", False, 0)]
)
def test_the_card_shows_gap_tokens_where_we_do(
    tiny_checkpoint, monkeypatch, source, writes_them, shown
):
    checkpoint = read_checkpoint(tiny_checkpoint).replace(task=Task(writes_sentinels=writes_them))
    write_folder(checkpoint, "exported")
    (ids,) = checkpoint.tokenizer.encode(["<extra_id_0> the <extra_id_1>"])
    written = torch.tensor([[0, *ids]])
    monkeypatch.setattr(
        "transformers.T5ForConditionalGeneration.generate", lambda *_, **__: written
    )
    (text,) = answers_of_the_card("exported", [{"source": source}])
    assert text.count("<") == text.count("<extra_id_") == shown and "the" in text


def test_an_adapter_keeps_the_task_and_has_a_card(run, answers):
    pytest.importorskip("peft")
    run("t5heads", "export", ARCHIVE, "exported")
    train_from(run, "exported", lora={"rank": 2})
    run("t5heads", "export", "new", "adapter", "--adapter")
    assert answers_of_the_card("adapter", EXPECTED["records"]) == EXPECTED["predictions"]
    assert read_task("adapter") == RETRAINED and answers("adapter") == EXPECTED["predictions"]
    Path("adapter/t5heads.json").unlink()  # as if peft had trained it on our export
    assert read_task("adapter") == TASK
