import csv
import datetime
import gzip
import io
import json
import random

import pyarrow.parquet
import pytest

from allennlp_t5heads.data.findings import Findings
from allennlp_t5heads.data.lines import RECORD_LIMIT
from allennlp_t5heads.data.pairs import PairFormat
from allennlp_t5heads.data.texts import read_texts
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import Template

PAIRS = [("Red, not blue", ["Rot; nicht blau"]), ("Green", ["緑"])]
TSV = "Red, not blue\tRot; nicht blau\nGreen\t緑\n"
RECORDS = [{"source": source, "target": targets[0]} for source, targets in PAIRS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
PARALLEL = {"source_suffix": ".en", "target_suffixes": (".de",)}


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return str(tmp_path / name)

    return write


def read(path, findings=None, prediction=False, **options):
    pair_format = PairFormat(prediction=prediction, needs_targets=not prediction, **options)
    return [pair[:2] for pair in pair_format.read(str(path), findings)]


def lines_by_message(notes):
    return {message: [line for _, line in lines.first] for message, lines in notes.items()}


SAME_PAIRS = {
    "plain.tsv": TSV,
    "tabs.txt": TSV,
    "WINDOWS.TSV": "\ufeff" + TSV.replace("\n", "\r\n"),
    "blank_rows.tsv": "\n\t\n" + TSV + " \n\n",
    "padded.tsv": TSV.replace("\t", " \t ").replace("\n", "\t\t\n"),
    "titles.tsv": "Hues\n\nTARGET \tid\t Source\nRot; nicht blau\t1\tRed, not blue\n緑\t2\tGreen",
    "pandas.csv": ',source,target\n0,"Red, not blue",Rot; nicht blau\n1,Green,緑\n',
    "comma.csv": '"Red, not blue", "Rot; nicht blau"\nGreen, 緑\n',
    "semicolon.csv": 'Red, not blue;"Rot; nicht blau"\nGreen;緑\n',
    "excel.csv": 'sep=;\nsource;target\nRed, not blue;"Rot; nicht blau"\nGreen;緑\n;\n',
    "excel_no_header.csv": 'sep=;\nRed, not blue;"Rot; nicht blau"\nGreen;緑\n',
    "tabs.csv": TSV,
    "lines.jsonl": "\n" + JSONL + "\n",
    "lines.json": JSONL.rstrip(),
    "array.json": "\ufeff " + json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
}


@pytest.mark.parametrize("packing", ["", ".gz"])
@pytest.mark.parametrize("name", SAME_PAIRS)
def test_every_form_gives_the_same_pairs(write, name, packing):
    findings = Findings()
    assert read(write(name + packing, SAME_PAIRS[name]), findings) == PAIRS
    assert not findings.skipped and not findings.doubts


def test_tsv_is_literal_unless_quoting_is_set(write):
    assert read(write("a.tsv", '"Wait\t24"\nNA\tnull')) == [('"Wait', ['24"']), ("NA", ["null"])]
    path, findings = write("b.tsv", '"a ""b"""\tc\n"two\nlines"\td\n'), Findings()
    assert read(path, quoting=True) == [('a "b"', ["c"]), ("two\nlines", ["d"])]
    assert read(path, findings)[0] == ('"a ""b"""', ["c"])
    ((warning, lines),) = lines_by_message(findings.doubts).items()
    assert "`quoting: true`" in warning and lines == [1, 2]


@pytest.mark.parametrize("delimiter", ",;")
def test_whatever_the_csv_module_writes_reads_back(write, delimiter):
    draw = random.Random(0)
    for _ in range(50):
        texts = ["x" + "".join(draw.choices('a ,;"\n\t', k=6)) + "y" for _ in range(6)]
        rows = list(zip(texts[::2], texts[1::2]))
        content = io.StringIO()
        csv.writer(content, delimiter=delimiter).writerows([("source", "target"), *rows])
        assert read(write("a.csv", content.getvalue())) == [(a, [b]) for a, b in rows]


def test_columns_by_name_or_number_and_several_references(write):
    path = write("a.tsv", "id\tEnglish\tgerman\tgerman\n7\tyes\tja\tdoch\n8\tno\t\tnein\n")
    expected = [("yes", ["ja", "doch"]), ("no", ["nein"])]
    assert read(path, source_field="english", target_fields=["German"]) == expected
    assert read(path, source_field=1, target_fields=[2, 3])[1:] == expected


def test_a_header_is_looked_for_in_ten_rows_only(write):
    assert read(write("a.tsv", "a\tb\n" * 9 + "source\ttarget\nc\td")) == [("c", ["d"])]
    assert len(read(write("b.tsv", "a\tb\n" * 10 + "source\ttarget\nc\td"))) == 12


LONG = "A small red house.\tEin Haus.\nA tall green tree.\tEin Baum.\n"
# What is read for prediction, and a word of the warning if there must be one.
AMBIGUOUS_TABLES = {
    "word.tsv": ("house\tHaus\nsource\tQuelle\ntree\tBaum\n", ["house", "source", "tree"], None),
    "word_alone.tsv": ("house\nsource\ntree\n", ["house", "source", "tree"], None),
    "word_first.tsv": ("source\tQuelle\ntree\tBaum\n", ["tree"], "taken for a header"),
    "above.tsv": ("a\tb\nsource\ttarget\nc\td\n", ["c"], "above the header"),
    "ids.csv": ("id,text\n7,house\n8,tree\n", ["house", "tree"], "headed 'text'"),
    "pandas.csv": (",Satz\n0,house\n1,tree\n", ["house", "tree"], "headed 'Satz'"),
    "numbered.tsv": ("1\thouse\n2\ttree\n", ["1", "2"], "all numbers"),
    "listed.txt": ("1.\thouse\n2.\ttree\n", ["1.", "2."], "all numbers"),
    "named_ids.csv": ("id,tweet\nq1,house\n", ["id", "q1"], "looks like a header"),
    "ids_last.csv": ("Satz,id\nhouse,1\n", ["Satz", "house"], "looks like a header"),
    "one_known.tsv": ("zh\tvi\n你好\tXin chào\n", ["zh", "你好"], "looks like a header"),
    "commas.tsv": ("source,target\na,b\n", ["source,target", "a,b"], "Name the file .csv"),
    "languages.csv": ("en,de\nhouse,Haus\n", ["house"], "taken for a header"),
    "one_name.csv": ("text\nhouse\n", ["house"], "taken for a header"),
    "odd_names.tsv": (
        "Englisch\tDeutsch\n" + LONG,
        ["Englisch", "A small red house.", "A tall green tree."],
        "looks like a header",
    ),
    "commas.csv": ("Hello, Tom.\nBye, Ann.\n", ["Hello", "Bye"], "name the file .txt"),
    "sum.csv": ("Hi, Al.\nNo, Ann.\nPay 1,000.\n", ["Hi", "No", "Pay 1"], "name the file .txt"),
    "quoted_commas.csv": ('"Yes, Al.",Ja\n"No, Al.",Nein\n', ["Yes, Al.", "No, Al."], None),
    "indented.txt": ("\thouse\n\ttree\nbush\n", ["\thouse", "\ttree", "bush"], None),
    "indented.tsv": ("\thouse\n\ttree\n", ["house", "tree"], None),
    "partly_indented.tsv": ("\tred house\ntree\nbush\n", ["", "tree", "bush"], "leading tab"),
}


@pytest.mark.parametrize("name", AMBIGUOUS_TABLES)
def test_an_ambiguous_table_is_read_rightly_or_with_a_warning(write, name):
    text, sources, warning = AMBIGUOUS_TABLES[name]
    findings = Findings()
    assert [source for source, _ in read(write(name, text), findings, prediction=True)] == sources
    assert [warning in doubt and "`source_field`" in doubt for doubt in findings.doubts] == (
        [True] if warning else []
    )


def test_a_header_with_other_names_is_not_trained_on(write):
    assert read(write("a.tsv", "en\tde\n" + TSV)) == PAIRS
    assert read(write("a.tsv", "en\tde\n"), source_field=0, target_fields=[1]) == [("en", ["de"])]
    with pytest.raises(InputError, match="'id,text'.*`source_field`"):
        read(write("a.csv", "id,text\n1,house\n"))


@pytest.mark.parametrize("text", ["Hello, Tom.\nBye.\n", "Hi, Al.\nHello, Tom.\nBye.\n"])
def test_a_comma_in_a_file_of_one_column_is_refused(write, text):
    with pytest.raises(InputError, match="line 1: .*double quotes.*txt"):
        read(write("a.csv", text), prediction=True)


def test_incomplete_rows_are_skipped_and_noted(write):
    findings = Findings()
    text = "source\ttarget\na\t\n\tb\nc\n\nsource\ttarget\nd\te\n"
    assert read(write("a.tsv", text), findings) == [("d", ["e"])]
    assert lines_by_message(findings.skipped) == {
        "an empty target": [2, 4],
        "an empty source": [3],
        "the header again": [6],
    }


def test_an_empty_field_of_a_template_is_noted(write):
    path, findings = write("a.csv", "q,c,target\na,b,x\na,,y\n"), Findings()
    assert read(path, findings, template=Template("{q}|{c}")) == [("a|b", ["x"]), ("a|", ["y"])]
    ((warning, lines),) = lines_by_message(findings.doubts).items()
    assert "`source_template`" in warning and lines == [3]


def test_a_further_target_field_that_a_record_lacks_is_noted(write):
    text = '{"source": "a", "r0": "b", "r1": null}\n{"source": "c", "r0": "d", "r_1": "e"}'
    findings = Findings()
    pairs = read(write("a.jsonl", text), findings, target_fields=["r0", "r1"])
    assert pairs == [("a", ["b"]), ("c", ["d"])]
    ((warning, lines),) = lines_by_message(findings.doubts).items()
    assert '"r1"' in warning and lines == [2]


def test_json_values(write):
    text = """{"source": ["One.", "Two."], "target": ["", "A", "B"]}
        {"source": 7, "target": 1.50}
        {"source": " kept ", "target": true}
        {"source": "gap", "target": NaN}
        {"source": null, "target": "gap"}"""
    expected = [("One. Two.", ["A", "B"]), ("7", ["1.50"]), (" kept ", ["true"])]
    assert read(write("a.jsonl", text)) == expected


def test_json_paths(write):
    path = write("a.jsonl", '{"t": {"en": "a", "de": ["b", "c"]}, "x.y": "d"}')
    assert read(path, source_field="t.en", target_fields=["t.de.1", "x.y"]) == [("a", ["c", "d"])]
    with pytest.raises(InputError, match="t.en, t.de, x.y.*`source_field`"):
        read(path)
    with pytest.raises(InputError, match='"t" holds .* not text'):
        read(path, source_field="t")


@pytest.mark.classic
@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_streams(write, indent):
    draw = random.Random(0)
    texts = ["x" + "".join(draw.choices('é"\\],{', k=draw.randrange(15))) for _ in range(300)]
    content = json.dumps([{"source": text, "target": 1} for text in texts], indent=indent)
    pairs = PairFormat().read(write("a.json", content[:-1] + " "))
    read_so_far = [next(pairs) for _ in texts]
    assert [pair.source for pair in read_so_far] == texts
    assert read_so_far[-1].line == (2 + 4 * 299 if indent else 1)
    with pytest.raises(InputError, match="Incomplete"):
        next(pairs)


def test_an_array_may_hold_pythons_nan(write):
    rows = [{"source": "a", "target": target} for target in (1.5, float("nan"), "NaN")]
    assert read(write("a.json", json.dumps(rows, indent=1))) == [("a", ["1.5"]), ("a", ["NaN"])]


SQUAD = {
    "version": "1.1",
    "data": [
        {
            "title": "Hues",
            "paragraphs": [
                {
                    "context": "Grass is green.",
                    "qas": [
                        {"id": "q1", "question": "Grass?", "answers": [{"text": "green"}] * 2},
                        {"id": "q2", "question": "Sky?", "answers": []},
                    ],
                }
            ],
        }
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
def test_squad_is_read_as_one_record_a_question(write, indent):
    path = write("a.json", json.dumps(SQUAD, indent=indent))
    template = Template("{title}: {question} {context}")
    assert read(path, template=template) == [("Hues: Grass? Grass is green.", ["green", "green"])]
    with pytest.raises(InputError, match="id, title, context, question, answers.*source_template"):
        read(path)


@pytest.mark.classic
def test_parquet_as_the_hub_writes_it(tmp_path):
    answers = {"text": ["b", "c"], "answer_start": [0, 1]}
    rows = [{"q": "a", "answers": answers, "label": 1, "day": datetime.date(2020, 1, 2)}] * 300
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
    assert read(path, source_field="q") == [("a", ["b", "c"])] * 300
    options = {"source_field": "q", "target_fields": ["label"], "labels": {"0": "no", "1": "yes"}}
    assert read(path, **options)[0] == ("a", ["yes"])
    pair = next(PairFormat("q", needs_targets=False, prediction=True).read(str(path)))
    assert pair.carried == {"answers": answers, "label": 1, "day": "2020-01-02"}
    assert "b" in read_texts(path)


@pytest.mark.classic
def test_parquet_numbers_keep_their_digits_and_a_map_is_not_text(tmp_path):
    scores = pyarrow.array([3.8, 5, float("nan"), None], "float32")
    maps = pyarrow.array([[("en", "a")]] * 4, pyarrow.map_(pyarrow.string(), pyarrow.string()))
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"source": list("abcd"), "target": scores, "map": maps})
    pyarrow.parquet.write_table(table, path)
    assert read(path) == [("a", ["3.8"]), ("b", ["5.0"])]
    with pytest.raises(InputError, match='"map" holds .* not text'):
        read(path, source_field="map")


BAD_FILES = {
    "empty.tsv": ("", "is empty"),
    "header_only.csv": ("source,target\n", "is empty"),
    "stray_tab.tsv": (TSV + "a\tb\tc\n", "line 3: .*3 columns.*stray tab"),
    "first_row.tsv": ("a\tb\tc\n" + TSV, "line 1: .*3 columns"),
    "stray_comma.csv": ("source,target\nyes, please,ja\n", "line 2: .*double quotes"),
    "three.csv": ("id,en,de\n1,a,b\n", "'id,en,de'.*`source_field`"),
    "one.tsv": ("a,b\nc,d\n", "1 column.*delimiter"),
    "twice.tsv": ("source\tsource\ttarget\na\tb\tc\n", "several columns"),
    "open_quote.csv": ('a,b\n"c,d\ne,f\n', "line 2: .*quoting is broken"),
    "cut.jsonl": (JSONL + '{"source": "a", "tar', "line 3: .*not valid JSON"),
    "no_target.jsonl": (JSONL + '{"source": "a"}', "line 3: .*`target_field`"),
    "half_emoji.jsonl": ('{"source": "\\ud83d", "target": "a"}', "line 1: .*surrogate"),
    "deep.jsonl": ('{"a":' * 100_000, "nested too deeply"),
    "900_deep.jsonl": ('{"a":' * 900 + "1" + "}" * 900, "line 1: .*nested too deeply"),
    "deep.json": ("[" * 100_000, "line 1: .*nested too deeply"),
    "half_emoji.json": ('[{"source": "\\ud83d b", "target": "a"}]', "line 1: .*surrogate"),
    "text.parquet": (TSV, "not a whole Parquet file"),
    "squad.json": ('{"data": [{"paragraphs": [{"context": "a"}]}]}', "SQuAD.*qas"),
    "strings.json": ('["a"]', "not a JSON object"),
    "typo.json": ('[\n{"source": "a",\n"target" "b"}]', "line 3: .*not valid JSON"),
    "two_arrays.json": ("[]\n[]", "line 2: .*Additional data"),
    "huge.jsonl": (JSONL + json.dumps({"source": "a" * RECORD_LIMIT}), "line 3: .*limit"),
    "huge.json": (json.dumps([{"source": "a" * RECORD_LIMIT}]), "line 1: .*limit"),
    "huger.json": ('[\n{"source": "' + "a" * 3 * RECORD_LIMIT, "line 2: .*limit"),
    "huge.csv": ('a,b\n"' + ("a" * 999 + "\n") * 1001, "line 2 .*limit"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named_with_the_cause(write, name):
    text, message = BAD_FILES[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(write(name, text))


def test_a_long_csv_cell_within_the_limit_is_read(write):
    assert read(write("a.csv", "a" * 200_000 + ",b")) == [("a" * 200_000, ["b"])]


@pytest.mark.parametrize(
    "options", [{"source_field": -1}, {"target_fields": [""]}, {"target_suffixes": [".de"]}]
)
def test_bad_keys_are_refused(options):
    with pytest.raises(InputError, match="`source_(field|suffix)`"):
        PairFormat(**options)


def test_parallel_files_stay_in_step(write, tmp_path):
    write("x.en.gz", "a\u2028b\r\n\nc\td\n")
    write("x.de", "e\rf\nalone\ng\n\n")
    expected = [("a\u2028b", ["e\rf"]), ("c\td", ["g"])]
    assert read(tmp_path / "x", **PARALLEL) == read(tmp_path / "x.en.gz", **PARALLEL) == expected
    assert read(tmp_path, source_suffix="x.en", target_suffixes=["x.de"]) == expected
    assert read(write("other.tsv", TSV), **PARALLEL) == PAIRS


def test_parallel_files_that_are_uneven_or_missing(write, tmp_path):
    with pytest.raises(InputError, match="x.en does not exist"):
        read(tmp_path / "x", **PARALLEL)
    write("x.en", "a\nb\n\n")
    with pytest.raises(InputError, match="x.de cannot be read"):
        read(tmp_path / "x", **PARALLEL)
    assert read(tmp_path / "x", prediction=True, **PARALLEL) == [("a", []), ("b", []), ("", [])]
    write("x.de", "c\n")
    with pytest.raises(InputError, match="x.en has 3 lines and .*x.de has 1"):
        read(tmp_path / "x", **PARALLEL)


WITHOUT_TARGETS = {
    "one.tsv": "a, b\n\nc\n",
    "some.tsv": "a, b\t\n\tx\nc\ty\n",
    "named.tsv": "id\tsource\n1\ta, b\n2\t\n3\tc\n",
    "one.csv": 'source\n"a, b"\n\nc\n',
    "plain.txt.gz": "a, b\n\nc\n",
    "lines.jsonl": '{"source": "a, b"}\n\n{"source": "c", "target": "y"}\n',
    "array.json": '[{"source": "a, b"}, {"source": null}, {"source": "c"}]',
}


@pytest.mark.parametrize("name", WITHOUT_TARGETS)
def test_prediction_skips_no_row(write, name):
    pairs = read(write(name, WITHOUT_TARGETS[name]), prediction=True)
    assert [source for source, _ in pairs] == ["a, b", "", "c"]


def test_prediction_loses_no_part_of_a_line(write):
    lines = ["source", '"Go," I said.', "a\tb"]
    pairs = read(write("a.txt", "\n".join(lines)), prediction=True, quoting=True)
    assert [source for source, _ in pairs] == lines
    with pytest.raises(InputError, match="line 3: .*double quotes"):
        read(write("a.csv", "a\nb\nyes, please\n"), prediction=True)


@pytest.mark.parametrize("name", ["plain.tsv", "semicolon.csv", "lines.jsonl", "array.json"])
def test_all_texts_of_a_data_file(write, name):
    texts = list(read_texts(write(name, SAME_PAIRS[name])))
    assert texts == ["Red, not blue", "Rot; nicht blau", "Green", "緑"]


def test_all_texts_of_plain_and_nested_files(write):
    assert list(read_texts(write("a.de.gz", "a, b\n\nc\n"))) == ["a, b", "c"]
    assert list(read_texts(write("a.jsonl", '{"t": {"en": ["a", "b"], "de": null}}'))) == ["a", "b"]
