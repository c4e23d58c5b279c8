"""Stock `allennlp predict` with our predictor: its batches, and what a line may ask for."""

import io
import json
import sys

import pytest
import torch
from allennlp.models.archival import load_archive
from allennlp.predictors import Predictor

from allennlp_t5heads import T5HeadsModel, T5HeadsPredictor
from allennlp_t5heads.decoding.scheduler import Scheduler
from support.texts import SENTENCES

SOURCES = [*SENTENCES, *SENTENCES[:8]]
LINES = "".join(json.dumps({"source": source}) + "\n" for source in SOURCES)


@Predictor.register("test-subclass")
class Subclass(T5HeadsPredictor):
    pass


@pytest.fixture(scope="module")
def predictor(tiny_archive):
    return T5HeadsPredictor.load(tiny_archive)


@pytest.fixture
def predict(run_allennlp, tiny_archive, tmp_path):
    """`predict(records, *flags)` gives the output's records. `records` may be a file's text."""

    def run(records, *flags, name="in.jsonl", overrides=None):
        inputs, output = tmp_path / name, tmp_path / "out.jsonl"
        text = records if isinstance(records, str) else "\n".join(map(json.dumps, records))
        inputs.write_text(text, encoding="utf-8")
        flags = ["--output-file", output, "--silent", "-o", json.dumps(overrides or {}), *flags]
        result = run_allennlp("predict", tiny_archive, name if name == "-" else inputs, *flags)
        assert result.returncode == 0, result.stderr
        return list(map(json.loads, output.read_text(encoding="utf-8").split("\n")[:-1]))

    return run


@pytest.fixture
def seen(monkeypatch):
    """The size of each call of the model, and the slots of each search."""
    calls, batches = [], []
    predict, start = T5HeadsModel._predict, Scheduler.run

    def counting_predict(self, sources, **keys):
        calls.append(len(sources))
        return predict(self, sources, **keys)

    def counting_start(self, sources, *rest):
        batches.append(self.slots)
        return start(self, sources, *rest)

    monkeypatch.setattr(T5HeadsModel, "_predict", counting_predict)
    monkeypatch.setattr(Scheduler, "run", counting_start)
    return calls, batches


def texts_of(records):
    return [record["predicted_text"] for record in records]


@pytest.mark.parametrize(
    "flags, in_block, sizes",
    [
        ([], None, [32]),
        (["--batch-size", 15], None, [15]),
        ([], 25, [25]),
        (["--batch-size", 30], 25, [30]),
        (["--use-dataset-reader"], None, [32]),
    ],
)
def test_batch_size_sets_the_slots_and_outputs_keep_their_order(
    predict, predictor, seen, flags, in_block, sizes
):
    calls, batches = seen
    overrides = in_block and {"model.beam_search.batch_size": in_block}
    texts = texts_of(predict(LINES, *flags, overrides=overrides))
    assert calls == [40] and batches == sizes
    assert texts == predictor.generate(SOURCES) and len(set(texts)) > 1


def test_a_long_input_is_read_a_window_at_a_time(predict, predictor, seen, monkeypatch):
    monkeypatch.setattr("allennlp_t5heads.commands.stock.predict.WINDOW_BATCHES", 3)
    texts = texts_of(predict(LINES, "--batch-size", 5))
    assert seen[0] == [15, 15, 10] and texts == predictor.generate(SOURCES)


@pytest.mark.parametrize(
    "flags, calls",
    [
        (["--batch-size", 1], [1, 1, 1]),
        (["--predictor", "test-subclass"], [1, 1, 1]),
        (["--predictor", "test-subclass", "--batch-size", 2], [2, 1]),
    ],
)
def test_batch_size_1_and_other_predictors_get_no_window(predict, seen, flags, calls):
    assert len(predict([{"source": source} for source in SOURCES[:3]], *flags)) == 3
    assert seen[0] == calls


@pytest.mark.parametrize("is_typed, calls", [(True, [1, 1, 1]), (False, [3])])
def test_typed_lines_are_answered_one_by_one(predict, seen, monkeypatch, is_typed, calls):
    class Input(io.TextIOWrapper):
        def isatty(self):
            return is_typed

    monkeypatch.setattr(sys, "stdin", Input(io.BytesIO(b'{"source": "Hello"}\n' * 3)))
    assert len(predict([], name="-")) == 3
    assert seen[0] == calls


def test_each_line_has_its_own_choices_prefix_and_other_keys(predict, predictor):
    choices = ["Vielen Dank!", "Guten Morgen."]
    records = [
        {"id": 7, "source": SOURCES[0], "choices": choices},
        {"id": "b", "source": SOURCES[2], "target_prefix": "Das Haus", "about": {"tags": ["ü"]}},
        {"source": SOURCES[4]},
    ]
    chosen, begun, free = predict(records, overrides={"model.beam_search.max_steps": 24})

    log_probs = predictor.score([SOURCES[0]] * 2, choices)
    score, text = max(zip(log_probs, choices))
    assert chosen["predicted_text"] == text
    assert chosen["predicted_log_probs"] == pytest.approx(score, abs=1e-4)
    assert begun["predicted_text"].startswith("Das Haus")
    assert texts_of([begun, free]) == predictor.generate(
        [SOURCES[2], SOURCES[4]], target_prefixes=["Das Haus", ""], max_steps=24
    )
    carried = [{key: line[key] for key in line.keys() - free.keys()} for line in (chosen, begun)]
    assert carried == [{"id": 7}, {"id": "b", "about": {"tags": ["ü"]}}]


def test_labels_come_with_their_probabilities(predict, predictor):
    labels = ["kalt", "klein", "schön"]
    records = [{"id": row, "source": source} for row, source in enumerate(SOURCES[:3])]
    outputs = predict(records, overrides={"dataset_reader.target_labels": labels})
    for record, output in zip(records, outputs):
        log_probs = torch.tensor(predictor.score([record["source"]] * 3, labels))
        expected = dict(zip(labels, log_probs.softmax(0).tolist()))
        assert output["label_probabilities"] == pytest.approx(expected, rel=1e-3)
        assert output["predicted_text"] == labels[log_probs.argmax()]
        assert output["predicted_log_probs"] == pytest.approx(log_probs.max().item(), abs=1e-3)
    assert [output["id"] for output in outputs] == [0, 1, 2]


def test_the_n_best_list_is_the_searchs(predict, predictor):
    (output,) = predict([{"source": SOURCES[0]}], overrides={"model.beam_search.n_best": 2})
    (expected,) = predictor.search(SOURCES[:1], n_best=2)
    assert [entry["tokens"] for entry in output["n_best"]] == [out.tokens for out in expected]
    assert output["predictions"] == expected[0].tokens != expected[1].tokens


def test_a_line_may_narrow_the_labels_or_be_blank(predict):
    records = [{"source": SOURCES[0], **keys} for keys in ({"choices": ["Haus"]}, {"source": ""})]
    records += [{"source": SOURCES[0], "target_prefix": word} for word in ("Das", "Wir")]
    outputs = predict(
        records, overrides={"dataset_reader.target_labels": ["Das Haus", "Wir gehen"]}
    )
    assert [out["predicted_text"] for out in outputs] == ["Haus", "", "Das Haus", "Wir gehen"]


def test_generate_keeps_to_an_archives_labels(tiny_archive):
    labels = ["kalt", "klein", "schön"]
    archive = load_archive(tiny_archive, overrides={"dataset_reader.target_labels": labels})
    predictor = T5HeadsPredictor.from_archive(archive)
    assert set(predictor.generate(SOURCES)) <= set(labels)
    assert predictor.generate(SOURCES[:1], choices=["Haus"]) == ["Haus"]


@pytest.mark.parametrize(
    "block, allowed", [({"banned": ["kl", "sch"]}, ["kalt"]), ({"choices": ["schön"]}, ["schön"])]
)
def test_the_block_holds_with_labels(predict, block, allowed):
    labels = {"cold": "kalt", "small": "klein", "fine": "schön"}
    overrides = {"dataset_reader.target_labels": labels, "model.beam_search": block}
    for line in predict([{"source": source} for source in SOURCES[:8]], overrides=overrides):
        assert [line["predicted_text"]] == [labels[line["predicted_label"]]] == allowed
        assert line["label_probabilities"][allowed[0]] == 1


def test_an_inputs_own_keys_are_never_overwritten(predict):
    own = {"truncated": "no", "predicted_text": "old", "predicted_text_2": "older"}
    plain, line = predict([{"source": SOURCES[0]}, {"source": SOURCES[0], **own}])
    assert {key: line[key] for key in own} == own
    assert line["truncated_2"] == plain["truncated"]
    assert line["predicted_text_3"] == plain["predicted_text"]


def test_a_missing_field_is_named_with_its_line(run_allennlp, tiny_archive, tmp_path):
    inputs = tmp_path / "in.jsonl"
    inputs.write_text('{"text": "Good."}\n{"body": "Good.", "source": "forum"}\n')
    template = json.dumps({"dataset_reader.source_template": "Review: {text}"})
    result = run_allennlp("predict", tiny_archive, inputs, "-o", template)
    assert result.returncode == 1 and "in.jsonl, line 2" in result.stderr
    assert '"text"' in result.stderr
