import csv
import datetime
import gzip
import io
import json
import random
import zipfile
from functools import partial

import openpyxl
import pandas
import pyarrow.parquet
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font

from allennlp_t5heads.data.formats import FileFormat
from allennlp_t5heads.data.table_output import write_records, write_table
from allennlp_t5heads.errors import InputError


def answered(path, name, answer=str.upper, **keys):
    """The table that comes out when each prediction is `answer` of its source."""
    file_format, output = FileFormat(strict=True, **keys), path.with_name(name)
    entries = file_format.read(str(path), needs_targets=False, every_row=True)
    write_table(output, str(path), file_format, (), (answer(entry.values[0]) for entry in entries))
    return output


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


COPIES = {
    "cells.csv": (
        'id,source,price\n007,"a, b",1.50\n008,,2.00\n009,"c ""d""", 30\n',
        'id,source,price,prediction\n007,"a, b",1.50,"A, B"\n'
        '008,,2.00,\n009,"c ""d""", 30,"C ""D"""\n',
    ),
    "excel.csv": (
        '\ufeffsep=;\r\nStock\r\n\r\nSource ;"n"\r\na, b;1,5\r\n;\r\n"c\nd";2',
        '\ufeffsep=;\r\nStock\r\n\r\nSource ;"n";prediction\r\n'
        'a, b;1,5;A, B\r\n;;\r\n"c\nd";2;"C\nD"',
    ),
    "short.tsv": (
        'source\tnote\na "b"\n\nc\td\n',
        'source\tnote\tprediction\na "b"\t\tA "B"\n\nc\td\tC\n',
    ),
    "from_r.tsv": ('"source"\t"n"\n"a"\t1\n', '"source"\t"n"\t"prediction"\n"a"\t1\t"A"\n'),
    "fenced.tsv": (
        "```tsv\nsource\tn\na\t1\n```\n",
        "```tsv\nsource\tn\tprediction\na\t1\tA\n```\n",
    ),
    "one.csv": ("text\na\n\nb\n", "text,prediction\na,A\n,\nb,B\n"),
    "pairs.tsv": ("Go on.\tWeiter.\n", "Go on.\tWeiter.\tGO ON.\n"),
    "again.csv": ("source,Prediction\na,b\n", "source,Prediction,prediction_2\na,b,A\n"),
    "header.csv": ("source,n\n", "source,n,prediction\n"),
    "lines.jsonl": (
        '{"source":"é","n":1.50,"o":{}} \r\n\n{"source": null}',
        '{"source":"é","n":1.50,"o":{}, "prediction": "É"} \r\n\n'
        '{"source": null, "prediction": ""}',
    ),
    "again.jsonl": (
        '{"source": "a"}\n{"source": "b", "prediction": 1}\n',
        '{"source": "a", "prediction_2": "A"}\n'
        '{"source": "b", "prediction": 1, "prediction_2": "B"}\n',
    ),
    "array.json": (
        '[{"source": "a", "n": 1.50}]',
        '[\n{"source": "a", "n": 1.50, "prediction": "A"}\n]\n',
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_text_file_gains_a_column_and_nothing_else_changes(tmp_path, name):
    before, after = COPIES[name]
    assert answered(saved(tmp_path, name, before), "out_" + name).read_bytes() == after.encode()


def test_another_encoding_becomes_utf8_with_its_mark(tmp_path):
    path = saved(tmp_path, "a.csv", "source\ncafé\n", "cp1252")
    output = answered(path, "out.csv.gz", lambda _: "緑", encoding="cp1252")
    assert gzip.decompress(output.read_bytes()).decode() == "\ufeffsource,prediction\ncafé,緑\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["UTF-8", "utf8", "utf_8_sig"])
def test_utf8_by_any_name_keeps_just_the_mark_that_it_had(tmp_path, encoding, mark):
    output = answered(saved(tmp_path, "a.csv", mark + "source\na\n"), "out.csv", encoding=encoding)
    assert output.read_bytes().decode() == mark + "source,prediction\na,A\n"


@pytest.mark.parametrize("name, delimiter", [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_the_csv_module_reads_back_any_cell_and_prediction(tmp_path, name, delimiter):
    draw = random.Random(0)
    for _ in range(40):
        texts = ["x" + "".join(draw.choices('a ,;"\n\t', k=6)) + "y" for _ in range(6)]
        rows = [["note", "source"], *map(list, zip(texts[::2], texts[1::2]))]
        content = io.StringIO()
        csv.writer(content, delimiter=delimiter).writerows(rows)
        output = answered(saved(tmp_path, name, content.getvalue()), "out_" + name, quoting=True)
        with open(output, newline="", encoding="utf-8") as file:
            found = list(csv.reader(file, delimiter=delimiter))
        assert found == [[*rows[0], "prediction"], *([*row, row[1].upper()] for row in rows[1:])]


def rows_of(path):
    if path.suffix == ".xlsx":
        sheet = openpyxl.load_workbook(path).active
        assert all(cell.data_type != "f" for row in sheet.rows for cell in row)
        names, *rows = sheet.values
        return [dict(zip(names, row)) for row in rows]
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with open(path, newline="", encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


KINDS = [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"]


@pytest.mark.parametrize("second", KINDS)
@pytest.mark.parametrize("first", KINDS)
def test_each_format_comes_out_as_each_and_no_prediction_is_a_formula(tmp_path, first, second):
    sources = ["=1+1", "@a", "- b", "-5", 'c, "d"\ne']
    records = [{"id": f" 00{n}", "source": "x" + text} for n, text in enumerate(sources)]
    path = answered(saved(tmp_path, "a.json", json.dumps(records)), "b" + first)
    rows = rows_of(answered(path, "c" + second, lambda text: text[1:]))
    guarded = ["'=1+1", "'@a", "'- b", *sources[3:]] if second in (".csv", ".tsv") else sources
    assert rows == [
        {**record, "prediction": record["source"].upper(), "prediction_2": text}
        for record, text in zip(records, guarded)
    ]


@pytest.mark.parametrize("labels", [[0, 1], [False, True]])
@pytest.mark.parametrize("kind", KINDS)
def test_a_label_keeps_its_type(tmp_path, kind, labels):
    records = [{"source": s, "label": n} for s, n in zip(["a", "b", ""], [*labels, labels[0]])]
    path = answered(saved(tmp_path, "a.json", json.dumps(records)), "b" + kind)
    *rows, blank = rows_of(answered(path, "c" + kind, dict(zip(["a", "b", ""], [*labels, ""])).get))
    assert [repr(row["prediction_2"]) for row in rows] == [repr(row["label"]) for row in rows]
    assert blank["prediction_2"] in ("", None)


def test_parquet_keeps_its_types_and_metadata(tmp_path):
    columns = {"source": ["a", None], "n": pyarrow.array([1, None], "int8"), "l": [[0.5], []]}
    table = pyarrow.table(columns, metadata={"by": "me"})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "a.parquet")
    found = pyarrow.parquet.read_table(answered(tmp_path / "a.parquet", "b.parquet"))
    assert found.select(list(columns)).equals(table) and found.schema.metadata == {b"by": b"me"}
    assert found["prediction"].to_pylist() == ["A", ""]


def test_a_workbook_keeps_formulas_styles_charts_and_other_sheets(tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2020, 1, 2)
    book.active.append(["Notes."])
    sheet = book.create_sheet("data")
    for row in [["Stock"], ["source", "day", "sum"], ["a", day, "=1+1"], [None, 7], ["b\tc", None]]:
        sheet.append(row)
    sheet["C2"].font = sheet["D3"].font = sheet["F3"].font = Font(bold=True)
    chart = BarChart()
    chart.add_data(Reference(sheet, 2, 3, 2, 4))
    sheet.add_chart(chart)
    book.save(tmp_path / "a.xlsx")

    output = answered(tmp_path / "a.xlsx", "b.xlsx", lambda text: text and f"={text} <&")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as before, zipfile.ZipFile(output) as after:
        changed = [name for name in before.namelist() if before.read(name) != after.read(name)]
    assert changed == ["xl/worksheets/sheet2.xml"]
    sheet = openpyxl.load_workbook(output, read_only=True)["data"]
    assert [row[:4] for row in sheet.values] == [
        ("Stock", None, None, None),
        ("source", "day", "sum", "prediction"),
        ("a", day, "=1+1", "=a <&"),
        (None, 7, None, None),
        ("b\tc", None, None, "=b\tc <&"),
    ]
    assert (sheet["C3"].data_type, sheet["D3"].data_type, sheet["D2"].font.b) == ("f", "s", True)


@pytest.mark.parametrize("first", [".csv", ".xlsx"])
def test_a_workbook_holds_control_characters_but_no_huge_text(tmp_path, first):
    path = answered(saved(tmp_path, "a.csv", "source\na\n"), "b" + first)
    output = answered(path, "c.xlsx", lambda _: "a\x07_x0041_")
    (entry,) = FileFormat("prediction_2").read(str(output), needs_targets=False)
    assert entry.values == ["a\x07_x0041_"]
    with pytest.raises(InputError, match="Row 2 .* 32,767"):
        answered(path, "d.xlsx", lambda _: "a" * 40_000)
    with pytest.raises(InputError, match="Name the output .xlsx"):
        answered(path, "d.xls")


@pytest.mark.parametrize("text", ["source\na\n", "\ufeffsource\na\n"])
def test_utf16_with_or_without_its_mark_gets_one(tmp_path, text):
    output = answered(saved(tmp_path, "a.csv", text, "utf-16-le"), "out.csv", encoding="utf-16-le")
    assert output.read_bytes().decode().startswith("\ufeffsource,prediction\n")


@pytest.mark.parametrize(
    "own, new",
    [(".csv", ".jsonl"), (".jsonl", ".csv"), (".xlsx", ".xlsx"), (".parquet", ".parquet")],
)
def test_a_stop_leaves_the_finished_rows_in_every_format(tmp_path, own, new):
    def one_answer():
        yield "Hund"
        raise KeyboardInterrupt

    path, output = tmp_path / f"in{own}", tmp_path / f"out{new}"
    write_records(path, [({"source": "dog"}, "x"), ({"source": "cat"}, "y")])
    with pytest.raises(KeyboardInterrupt):
        write_table(output, str(path), FileFormat(source_field="source"), (), one_answer())
    frame = {
        ".csv": pandas.read_csv,
        ".jsonl": partial(pandas.read_json, lines=True),
        ".parquet": pandas.read_parquet,
        ".xlsx": partial(pandas.read_excel, engine="openpyxl"),
    }[new](output)
    assert frame.dropna()[["source", "prediction_2"]].values.tolist() == [["dog", "Hund"]]
