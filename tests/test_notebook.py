"""Data frames as inputs, and training from Python."""

import json
import logging

import datasets
import pandas
import pytest

import allennlp_t5heads
from allennlp_t5heads import T5HeadsPredictor, read_checkpoint
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.surgery.examples import Examples
from support.texts import PAIRS

SOURCES, TARGETS = map(list, zip(*PAIRS[:4]))
QUICK = {"epochs": 1, "device": -1, "metrics": [], "overrides": {"trainer.callbacks": []}}


@pytest.fixture(scope="module")
def predictor(tiny_checkpoint):
    return T5HeadsPredictor.load(tiny_checkpoint)


@pytest.mark.parametrize("make", [pandas.DataFrame, datasets.Dataset.from_dict])
@pytest.mark.parametrize(
    "name, others", [("English", {}), ("Source", {"target": TARGETS}), ("text", {"id": [*"abcd"]})]
)
def test_a_frame_is_its_rows(predictor, make, name, others):
    frame, texts = make({**others, name: [*SOURCES[:3], None]}), [*SOURCES[:3], ""]
    assert predictor.search(frame, max_steps=3) == predictor.search(texts, max_steps=3)
    assert predictor.score(frame, TARGETS) == predictor.score(texts, TARGETS)
    assert predictor.classify(frame, TARGETS) == predictor.classify(texts, TARGETS)


def test_a_frames_columns_are_named_as_a_tables_are(predictor, tiny_checkpoint):
    frame = pandas.DataFrame({"name": SOURCES, "size": [1, 2, 3, 4], "note": TARGETS})[::-1]
    with pytest.raises(InputError, match="fields are: name, size, note"):
        predictor.generate(frame)
    for keys, texts in [
        ({"source_field": "note"}, frame["note"]),
        ({"source_template": "{size} {name}"}, [f"{n + 1} {SOURCES[n]}" for n in (3, 2, 1, 0)]),
    ]:
        named = T5HeadsPredictor.load(tiny_checkpoint, **keys)
        assert named.search(frame, max_steps=3) == predictor.search(texts, max_steps=3)
    with pytest.raises(InputError, match="the splits test"):
        predictor.generate(datasets.DatasetDict(test=datasets.Dataset.from_pandas(frame)))


def test_train_writes_a_run_that_the_command_goes_on_with(
    tiny_checkpoint, tmp_path, run_allennlp, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    run, handlers = tmp_path / "run", list(logging.getLogger().handlers)
    frame = pandas.DataFrame(PAIRS, columns=["source", "target"])
    tuned = allennlp_t5heads.train(
        tiny_checkpoint, PAIRS, frame, "~/run", prefix="größer: ", **QUICK
    )
    assert logging.getLogger().handlers == handlers
    assert tuned.reader.task == read_checkpoint(run).task
    assert read_checkpoint(run).task.source_prefix == "größer: "
    assert (tuned.reader.task.source_max_tokens, tuned.model.options.max_steps) == (512, 256)
    untuned = T5HeadsPredictor.load(tiny_checkpoint, prefix="größer: ")
    assert sum(tuned.score(SOURCES, TARGETS)) > sum(untuned.score(SOURCES, TARGETS))

    for flags, message in ({}, "not empty"), ({"recover": True}, "began with other data"):
        with pytest.raises(InputError, match=message):
            arguments = {**QUICK, **flags, "prefix": "größer: "}
            allennlp_t5heads.train(tiny_checkpoint, PAIRS[:2], frame, run, **arguments)
    more = ["--recover", "-o", '{"trainer.num_epochs": 2}']
    assert run_allennlp("train", run / "config.json", "-s", run, *more).returncode == 0
    assert json.loads((run / "metrics.json").read_text())["epoch"] == 1


def test_a_run_keeps_the_limits_of_the_archive_that_it_starts_from(tiny_checkpoint, tmp_path):
    data = datasets.Dataset.from_dict(
        {"text": [text * 300 for text in SOURCES[:2]], "label": [0, 1]}
    )
    data = data.cast_column("label", datasets.ClassLabel(names=["kalt", "klein"]))
    limits = {"source_max_tokens": 1100, "target_max_tokens": 300, "batch_tokens": 1100}
    first = allennlp_t5heads.train(tiny_checkpoint, data, data, tmp_path / "a", **limits, **QUICK)
    pairs = first.reader.pairs(str(tmp_path / "a" / "train.parquet"))
    assert [pair.references for pair in pairs] == [["kalt"], ["klein"]]

    # Every source is now longer than `batch_tokens`.
    second = allennlp_t5heads.train(
        tmp_path / "a/model.tar.gz", data, data, tmp_path / "b", **QUICK
    )
    for task in second.reader.task, read_checkpoint(tmp_path / "b").task:
        assert (task.source_max_tokens, task.target_max_tokens) == (1100, 300)
    assert second.model.options.max_steps == 300


def test_train_refuses_what_it_cannot_use(tiny_checkpoint, tmp_path):
    with pytest.raises(InputError, match=r"train\[0\] is 'Good morning.'"):
        allennlp_t5heads.train(tiny_checkpoint, SOURCES, PAIRS, tmp_path / "run")
    with pytest.raises(InputError, match="epoch"):
        allennlp_t5heads.train(tiny_checkpoint, PAIRS, PAIRS, tmp_path / "run", epoch=1)
    assert not (tmp_path / "run").exists()


def test_force_replaces_a_run_but_never_its_own_data(tiny_checkpoint, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"source": "old", "target": "alt"}\n')
    with pytest.raises(InputError, match="train.jsonl"):
        allennlp_t5heads.train(
            tiny_checkpoint, tmp_path / "train.jsonl", PAIRS, tmp_path, force=True
        )
    allennlp_t5heads.train(tiny_checkpoint, PAIRS[:2], PAIRS[:2], tmp_path, force=True, **QUICK)
    assert "Good morning." in (tmp_path / "train.jsonl").read_text()


def test_a_table_is_never_taken_for_the_names_of_its_columns(tiny_checkpoint):
    predictor = T5HeadsPredictor.load(tiny_checkpoint)
    frame = pandas.DataFrame({"source": ["Good morning."], "target": ["Guten Morgen."]})
    with pytest.raises(InputError, match="one of its columns"):
        predictor.score(frame, frame[["target"]])
    with pytest.raises(InputError, match="one of its columns"):
        predictor.classify(frame, frame[["target"]])
    with pytest.raises(InputError, match="must be a list"):
        predictor.generate(frame, choices=frame[["target"]])
    checkpoint = read_checkpoint(tiny_checkpoint)
    assert Examples(checkpoint, frame).pairs == Examples(checkpoint, frame.values.tolist()).pairs


def test_a_streamed_or_transformed_dataset_is_the_rows_that_it_gives(tiny_checkpoint):
    predictor = T5HeadsPredictor.load(tiny_checkpoint)
    stored = datasets.Dataset.from_dict({"text": ["Good morning."]})
    transformed = stored.with_transform(lambda rows: {"text": ["Thank you."] * len(rows["text"])})
    for data, text in (stored.to_iterable_dataset(), "Good morning."), (transformed, "Thank you."):
        assert predictor.search(data, max_steps=2) == predictor.search([text], max_steps=2)
