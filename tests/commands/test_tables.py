"""A table goes into `generate` or `predict`, and comes out with a column of predictions."""

import csv
import io
import json

import openpyxl
import pyarrow.parquet
import pytest

from allennlp_t5heads import T5HeadsPredictor
from support.texts import PAIRS

FIRST, SECOND = PAIRS[0][0], PAIRS[1][0]
ROWS = [["id", "text", "price"], ["007", FIRST, "1.50"], ["008", "", "2"], ["009", SECOND, " 30"]]


@pytest.fixture(scope="module")
def expected(tiny_archive):
    first, second = T5HeadsPredictor.load(tiny_archive).generate([FIRST, SECOND])
    assert first and second
    return [[*row, text] for row, text in zip(ROWS, ["prediction", first, "", second])]


@pytest.fixture(params=["generate", "predict"])
def answer(request, run_allennlp, tiny_archive):
    def run(table, output, *flags, model=tiny_archive):
        if request.param == "generate":
            return run_allennlp("t5heads", "generate", model, table, "--output", output, *flags)
        return run_allennlp("predict", model, table, "--output-file", output, "--silent", *flags)

    return run


def save(path, rows=ROWS):
    records = [dict(zip(rows[0], row)) for row in rows[1:]]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=";" if path.suffix == ".csv" else "\t").writerows(rows)
    return path


def load(path, delimiter=";"):
    if path.suffix == ".xlsx":
        return [[v or "" for v in row] for row in openpyxl.load_workbook(path).active.values]
    if path.suffix == ".parquet":
        records = pyarrow.parquet.read_table(path).to_pylist()
        return [list(records[0]), *(list(record.values()) for record in records)]
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter if path.suffix == ".csv" else "\t"))


@pytest.mark.parametrize("first, second", [("csv",) * 2, ("xlsx",) * 2, ("jsonl", "parquet")])
def test_a_table_gains_its_column(answer, expected, tmp_path, first, second):
    output = tmp_path / f"out.{second}"
    result = answer(save(tmp_path / f"in.{first}"), output, "--source-field", "text")
    assert result.returncode == 0, result.stderr
    assert load(output) == expected


@pytest.mark.parametrize(
    "rows, flags",
    [
        (ROWS, []),
        ([["id", "source"], ["1", FIRST]], ["--source-field", "text"]),
        ([["name", "city"], ["Ann", "Oslo"]], []),
    ],
)
def test_an_unclear_source_lists_the_columns(answer, tmp_path, rows, flags):
    result = answer(save(tmp_path / "in.csv", rows), tmp_path / "out.csv", *flags)
    assert result.returncode and ", ".join(map(repr, rows[0])) in result.stderr
    assert "--source-field" in result.stderr and not list(tmp_path.glob("out*"))


def test_an_archives_template_parts_and_labels_need_no_flag(
    answer, run_allennlp, tiny_config, tmp_path
):
    rows = [["text", "Part", "target"], [FIRST, "a", "1.0"], [SECOND, "b", "0"]]
    table = save(tmp_path / "in.xlsx", rows)
    keys = {
        "dataset_reader.source_template": "is {text} good",
        "dataset_reader.target_labels": {"0": "no", "1": "yes"},
        "dataset_reader.parts": {"a": {"source_prefix": "a: "}, "b": {"source_prefix": "b: "}},
        **dict.fromkeys(["train_data_path", "validation_data_path"], str(table)),
    }
    run = tmp_path / "run"
    result = run_allennlp("train", tiny_config(tmp_path), "-s", run, "-o", json.dumps(keys))
    assert result.returncode == 0, result.stderr
    result = answer(table, tmp_path / "out.tsv", model=run)
    assert result.returncode == 0, result.stderr
    records = [{"text": text, "part": part} for text, part, _ in rows[1:]]
    labels = [str(["no", "yes"].index(t)) for t in T5HeadsPredictor.load(run).generate(records)]
    assert load(tmp_path / "out.tsv") == [[*r, t] for r, t in zip(rows, ["prediction", *labels])]


def test_labels_come_back_as_the_data_stores_them(run_allennlp, tiny_config, tmp_path):
    def stored(model, name, rows):
        output = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        run_allennlp("t5heads", "generate", model, save(tmp_path / name, rows), "--output", output)
        return {type(json.loads(line)["prediction"]) for line in output.read_text().splitlines()}

    def trained(data, name, **model):
        keys = {"train_data_path": str(data), "validation_data_path": str(data)}
        reader = {"source_field": "text", "target_field": "y", "target_labels": {0: "a", 1: "b"}}
        keys.update({f"dataset_reader.{key}": value for key, value in reader.items()})
        config = tiny_config(tmp_path, **model)
        run_allennlp("train", config, "-s", tmp_path / name, "-o", json.dumps(keys))
        return tmp_path / name

    rows, unlabelled = [["text", "y"], [FIRST, 0], [SECOND, 1]], [["text"], [FIRST]]
    numbers = trained(save(tmp_path / "a.xlsx", rows), "numbers")
    assert stored(numbers, "b.jsonl", unlabelled) == {int}
    assert stored(numbers, "b.csv", rows) == {str}
    texts = trained(tmp_path / "b.csv", "texts", model_name=numbers)
    assert stored(texts, "c.jsonl", unlabelled) == {str}
    assert stored(texts, "c.xlsx", rows) == stored(texts, "c.parquet", rows) == {int}
    assert len(set(T5HeadsPredictor.load(texts).score([FIRST] * 4, [1, "1", "1.0", "b"], 1))) == 1


def test_a_named_class_comes_back_as_its_number(run_allennlp, tiny_checkpoint, tmp_path):
    names, path = ["2", "1", "zero"], tmp_path / "a.parquet"
    about = {"info": {"features": {"target": {"_type": "ClassLabel", "names": names}}}}
    columns = {"source": [FIRST, SECOND], "target": [0, 2]}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps(about)})
    pyarrow.parquet.write_table(table, path)
    keys = json.dumps({"dataset_reader.target_labels": names})
    output = tmp_path / "a.jsonl"
    run_allennlp("evaluate", tiny_checkpoint, path, "-o", keys, "--examples-output-file", output)
    rows = list(map(json.loads, output.read_text().splitlines()))
    assert [(row["label"], *row["references"]) for row in rows] == [(0, "2"), (2, "zero")]
    assert all(names[row["predicted_label"]] == row["prediction"] for row in rows)


def test_predict_takes_a_json_array(run_allennlp, tiny_archive, expected, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([{"source": FIRST, "id": 7}], indent=1))
    run_allennlp("predict", tiny_archive, tmp_path / "in.json", "--output-file", tmp_path / "out")
    line = json.loads((tmp_path / "out").read_text(encoding="utf-8"))
    assert (line["id"], line["predicted_text"]) == (7, expected[1][3])


def test_lines_become_a_table_and_a_table_is_printed(
    run_allennlp, tiny_archive, expected, tmp_path
):
    def generate(*arguments):
        return run_allennlp("t5heads", "generate", tiny_archive, *arguments)

    text, table = tmp_path / "in.txt", save(tmp_path / "in.csv")
    text.write_text(f"{FIRST}\n\n{SECOND}\n")
    generate(text, "--output", tmp_path / "a.csv")
    run_allennlp(
        "predict", tiny_archive, text, "--use-dataset-reader", "--output-file", tmp_path / "b.csv"
    )
    rows = [["source", "prediction"], *(row[1::2] for row in expected[1:])]
    assert load(tmp_path / "a.csv", ",") == load(tmp_path / "b.csv", ",") == rows
    printed = generate(table, "--source-field", 1).stdout
    assert list(csv.reader(io.StringIO(printed), delimiter=";")) == expected
    lines = generate(table, "--source-field", "text", "--json").stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == [row[3] for row in expected[1:]]
    assert "is for a table" in generate(text, "--source-field", "text").stderr
    assert "names a table" in generate(table, "--json", "--output", tmp_path / "c.csv").stderr
    assert "is an input" in generate(table, "--output", table, "--force").stderr
