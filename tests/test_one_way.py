"""Seeded records get transformers' answers from every command and method, as a model moves on.

The expected sources are written out here by hand, so they owe nothing to the product's `Task`.
"""

import csv
import json
import random
from typing import NamedTuple

import pytest
import torch

from allennlp_t5heads import Examples, T5HeadsPredictor, read_checkpoint
from allennlp_t5heads.tokenization import TextTokenizer
from support.checkpoints import reference_model
from support.texts import PAIRS

STEPS, LIMIT = 5, 16
MOODS = {"0": "kalt", "1": "klein", "2": "schön"}
LETTERS = {"first_one": "das Haus ist klein", "second_one": "der Hund ist kalt"}
TASK = {
    "source_prefix": "say: ",
    "parts": {
        "mood": {"source_template": "Review: {text}", "target_labels": MOODS},
        "pick": {
            "source_template": "{text} A: {choices.0} B: {choices.1}",
            "target_labels": LETTERS,
        },
        "de": {"source_prefix": "de: ", "source_max_tokens": LIMIT},
    },
}
WORDS = sorted({word for english, _ in PAIRS for word in english.lower().strip(".?!").split()})


class Case(NamedTuple):
    record: dict
    plain: str  # the record as one line of text
    source: str  # what the model must read
    target: str  # and write
    labels: dict


def make_cases(seed, count=15):
    draw, cases = random.Random(seed), []
    for number in range(count):
        part = list(TASK["parts"])[number % 3]
        text = " ".join(draw.sample(WORDS, 2 if number < 3 else draw.randint(3, 12)))
        record = {"id": f"row{number}", "part": part}
        if part == "mood":
            record.update(text=text, target=draw.randrange(3))
            rest = text, f"say: Review: {text}", MOODS[str(record["target"])], MOODS
        elif part == "pick":
            first, second = draw.sample(WORDS, 2)
            record.update(text=text, choices=[first, second], target=draw.choice(list(LETTERS)))
            plain = f"{text} A: {first} B: {second}"
            rest = plain, f"say: {plain}", LETTERS[record["target"]], LETTERS
        else:
            record.update(source=text, target=draw.choice(PAIRS)[1])
            rest = text, f"de: {text}", record["target"], {}
        cases.append(Case(record, *rest))
    draw.shuffle(cases)
    return cases


class Expected(NamedTuple):
    source: list
    was_cut: bool
    text: str
    label: object
    probabilities: dict
    log_prob: float  # of the target


@torch.no_grad()
def expect(folder, cases):
    model, tokenizer = reference_model(folder), TextTokenizer.load(folder)

    def log_prob(source, text):
        target = torch.tensor(tokenizer.encode([text]))
        return -model(source, labels=target).loss.item() * target.numel()

    def greedy(source):
        written = [model.config.decoder_start_token_id]
        while len(written) <= STEPS and written[-1] != tokenizer.eos_id:
            logits = model(source, decoder_input_ids=torch.tensor([written])).logits
            written.append(int(logits[0, -1, : len(tokenizer)].argmax()))
        return tokenizer.decode([written[1:]])[0]

    for case in cases:
        (ids,) = tokenizer.encode([case.source])
        was_cut = not case.labels and len(ids) > LIMIT
        ids = ids[: LIMIT - 1] + ids[-1:] if was_cut else ids
        source = torch.tensor([ids])
        scores = torch.tensor([log_prob(source, text) for text in case.labels.values()])
        label = list(case.labels)[scores.argmax()] if case.labels else None
        yield Expected(
            ids,
            was_cut,
            case.labels[label] if case.labels else greedy(source),
            label and type(case.record["target"])(label),
            dict(zip(case.labels.values(), scores.softmax(0).tolist())),
            log_prob(source, case.target),
        )


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def read_records(text):
    return list(map(json.loads, text.split("\n")[:-1]))


@pytest.fixture(scope="module")
def run(run_allennlp):
    def succeed(*arguments):
        result = run_allennlp(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return succeed


@pytest.fixture(scope="module")
def models(run, tiny_config, tiny_checkpoint, tmp_path_factory):
    """Each stage of one model's life, and an export of it. Only the first run names the task."""
    folder = tmp_path_factory.mktemp("stages")
    data = write_lines(folder / "data.jsonl", (json.dumps(case.record) for case in make_cases(0)))

    def train(name, base, **reader):
        search = {"beam_size": 1, "max_steps": STEPS}
        config = tiny_config(folder, model_name=base, beam_search=search, metrics=["accuracy"])
        keys = {"train_data_path": str(data), "validation_data_path": str(data)}
        keys.update({f"dataset_reader.{key}": value for key, value in reader.items()})
        run("train", config, "-s", folder / name, "-o", json.dumps(keys))
        return folder / name / "model.tar.gz"

    def with_export(archive, name):
        run("t5heads", "export", archive, folder / name)
        return archive, folder / name

    stages = {"trained": with_export(train("first", tiny_checkpoint, **TASK), "export")}
    stages["exported"] = (folder / "export",) * 2
    stages["trained from the export"] = with_export(train("second", folder / "export"), "2")
    third = train("third", folder / "second" / "model.tar.gz", max_instances=4)
    stages["trained from the archive"] = with_export(third, "3")
    run("t5heads", "resize", third, folder / "small.tar.gz", "--head-size", 4, "--data", data)
    stages["resized"] = with_export(folder / "small.tar.gz", "4")
    return stages


STAGES = ["trained", "exported", "trained from the export", "trained from the archive", "resized"]


@pytest.fixture(scope="module", params=STAGES)
def stage(request, models):
    (model, export), cases = models[request.param], make_cases(STAGES.index(request.param))
    expected = list(expect(export, cases))
    assert {row.was_cut for row in expected if row.label is None} == {True, False}
    return model, cases, expected


def close(values):
    return pytest.approx(values, rel=1e-3, abs=1e-4)


def assert_predicted(lines, cases, expected, as_stored=lambda label: label):
    assert len(lines) == len(cases)
    for line, case, row in zip(lines, cases, expected):
        assert (line["id"], line["predicted_text"]) == (case.record["id"], row.text)
        assert line["source_truncated"] == row.was_cut
        assert line.get("predicted_label") == (as_stored(row.label) if case.labels else None)
        assert line.get("label_probabilities", {}) == close(row.probabilities)


def test_the_commands_agree(run, stage, tmp_path):
    model, cases, expected = stage
    data = write_lines(tmp_path / "data.jsonl", (json.dumps(case.record) for case in cases))
    output = tmp_path / "output.jsonl"

    def written(*arguments):
        run(*arguments, output)
        return read_records(output.read_text(encoding="utf-8"))

    for flags in ([], ["--use-dataset-reader"]):
        assert_predicted(written("predict", model, data, *flags, "--output-file"), cases, expected)
    flat = [index for index, case in enumerate(cases) if "choices" not in case.record]
    with open(tmp_path / "data.csv", "w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, ["id", "part", "text", "source", "target"])
        table.writeheader()
        table.writerows(cases[index].record for index in flat)
    lines = written("predict", model, file.name, "--use-dataset-reader", "--output-file")
    assert_predicted(lines, *([rows[index] for index in flat] for rows in (cases, expected)), str)

    examples = written("evaluate", model, data, "--examples-output-file")
    assert [(row["prediction"], row.get("predicted_label")) for row in examples] == [
        (row.text, row.label) for row in expected
    ]
    for scored in (examples, read_records(run("t5heads", "score", model, data, "--json"))):
        assert [row["log_prob"] for row in scored] == close([row.log_prob for row in expected])
        assert [row.get("source_truncated", False) for row in scored] == [
            row.was_cut for row in expected
        ]

    for part in TASK["parts"]:
        own = [index for index, case in enumerate(cases) if case.record["part"] == part]
        texts = write_lines(tmp_path / "texts.txt", (cases[index].plain for index in own))
        lines = read_records(run("t5heads", "generate", model, texts, "--part", part, "--json"))
        assert [(line["text"], line["source_truncated"]) for line in lines] == [
            (expected[index].text, expected[index].was_cut) for index in own
        ]


def test_the_methods_agree(stage):
    model, cases, expected = stage
    predictor, records = T5HeadsPredictor.load(model), [case.record for case in cases]
    texts = [row.text for row in expected]
    assert predictor.generate(records) == texts
    assert ["".join(predictor.stream(record)) for record in records] == texts
    found = [(best.text, best.source_truncated) for (best,) in predictor.search(records)]
    assert found == [(row.text, row.was_cut) for row in expected]
    assert_predicted(list(map(predictor.predict_json, records)), cases, expected)
    assert predictor.score(records, [str(record["target"]) for record in records]) == close(
        [row.log_prob for row in expected]
    )
    for case, row in zip(cases, expected):
        if case.labels:
            assert predictor.classify([case.record]) == [close(row.probabilities)]
            assert predictor.generate([case.record], choices=case.labels.values()) == [row.text]


def test_surgery_reads_the_same_pairs(stage):
    model, cases, expected = stage
    checkpoint = read_checkpoint(model)
    encode, sources = checkpoint.tokenizer.encode, [row.source for row in expected]
    examples = Examples(checkpoint, [case.record for case in cases])
    assert sorted(examples.pairs) == sorted(zip(sources, encode([case.target for case in cases])))
    labelled = [(case, row) for case, row in zip(cases, expected) if case.labels]
    untargeted = [{**case.record, "target": None} for case, _ in labelled]
    answers = [(row.source, *encode([row.text])) for _, row in labelled]
    assert sorted(Examples(checkpoint, untargeted).pairs) == sorted(answers)


@pytest.mark.parametrize("name", ["trained", "trained from the export"])
def test_validation_agrees(models, name):
    (archive, export), cases = models[name], make_cases(0)
    expected = list(expect(export, cases))
    metrics = json.loads(archive.with_name("metrics.json").read_text())
    right = [row.text == case.target for case, row in zip(cases, expected)]
    assert metrics["validation_accuracy"] == pytest.approx(100 * sum(right) / len(right))
    tokens = sum(map(len, TextTokenizer.load(export).encode([case.target for case in cases])))
    surprise = torch.tensor(-sum(row.log_prob for row in expected) / tokens)
    assert metrics["validation_perplexity"] == close(surprise.exp().item())
