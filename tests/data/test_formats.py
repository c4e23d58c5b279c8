import csv
import datetime
import gzip
import io
import json
import random
import zipfile

import openpyxl
import pyarrow.parquet
import pytest

from allennlp_t5heads.data.findings import Findings
from allennlp_t5heads.data.formats import FileFormat
from allennlp_t5heads.data.lines import RECORD_LIMIT
from allennlp_t5heads.data.texts import read_texts
from allennlp_t5heads.errors import InputError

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


def read(path, findings=None, prediction=False, fields=(), **options):
    entries = FileFormat(**options).read(str(path), fields, findings, not prediction, prediction)
    return [("|".join(entry.values), entry.targets) for entry in entries]


def lines_by_message(notes):
    return {message: [line for _, line in lines.first] for message, lines in notes.items()}


SAME_PAIRS = {
    "plain.tsv": TSV,
    "tabs.txt": TSV,
    "WINDOWS.TSV": "\ufeff" + TSV.replace("\n", "\r\n"),
    "macintosh.csv": 'source,target\r"Red, not blue",Rot; nicht blau\rGreen,緑\r',
    "blank_rows.tsv": "\n\t\n" + TSV + " \n\n",
    "padded.tsv": TSV.replace("\t", " \t ").replace("\n", "\t\t\n"),
    "titles.tsv": "Hues\n\nTARGET \tid\t Source\nRot; nicht blau\t1\tRed, not blue\n緑\t2\tGreen",
    "pandas.csv": ',source,target\n0,"Red, not blue",Rot; nicht blau\n1,Green,緑\n',
    "comma.csv": '"Red, not blue", "Rot; nicht blau"\nGreen, 緑\n',
    "semicolon.csv": 'Red, not blue;"Rot; nicht blau"\nGreen;緑\n',
    "excel.csv": 'sep=;\nsource;target\nRed, not blue;"Rot; nicht blau"\nGreen;緑\n;\n',
    "excel_no_header.csv": 'sep=;\nRed, not blue;"Rot; nicht blau"\nGreen;緑\n',
    "tabs.csv": TSV,
    "roles.tsv": "text\tlabel\n" + TSV,
    "label_first.csv": 'Label,Text\nRot; nicht blau,"Red, not blue"\n緑,Green\n',
    "notes.csv": 'source,target,\n"Red, not blue",Rot; nicht blau,checked\nGreen,緑,\n',
    "from_r.tsv": '"source"\t"target"\n"Red, not blue"\t"Rot; nicht blau"\n"Green"\t"緑"\n',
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
    assert not findings.skipped


@pytest.mark.parametrize(
    "text, pairs",
    [
        ('"Wait\t24"\nNA\tnull', [('"Wait', ['24"']), ("NA", ["null"])]),
        ('"Go," I said.\tb\n"Go."\td', [('"Go," I said.', ["b"]), ('"Go."', ["d"])]),
        ('I said "go".\tb\n"Go."\td', [('I said "go".', ["b"]), ('"Go."', ["d"])]),
        ('"a ""b"""\tc\n"Go."\td', [('a "b"', ["c"]), ("Go.", ["d"])]),
        ('a\tb\n"two\nlines"\td\n', [("a", ["b"]), ("two\nlines", ["d"])]),
    ],
)
def test_a_tsv_files_quotes_show_whether_they_are_text(write, text, pairs):
    assert read(write("a.tsv", text)) == pairs


def test_quotes_that_could_be_either_need_the_key(write):
    path = write("a.tsv", 'a\tb\n"Yes, go."\td\n')
    with pytest.raises(InputError, match="line 2: .*`quoting`"):
        read(path)
    assert read(path, quoting=True)[1] == ("Yes, go.", ["d"])
    assert read(path, quoting=False)[1] == ('"Yes, go."', ["d"])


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


def test_columns_of_one_name_are_all_carried(write):
    (entry,) = FileFormat().read(write("a.csv", "source,n,n\na,1,2\n"), needs_targets=False)
    assert entry.others == {"n": "1", "n_2": "2"}


def test_a_header_is_looked_for_in_ten_rows_only(write):
    assert read(write("a.tsv", "title\n" * 9 + "source\ttarget\nc\td")) == [("c", ["d"])]
    assert len(read(write("b.tsv", "a\tb\n" * 10 + "source\ttarget\nc\td"))) == 12


LONG = "A small red house.\tEin Haus.\nA tall green tree.\tEin Baum.\n"
CLEAR_TABLES = {
    "word.tsv": ("house\tHaus\nsource\tQuelle\ntree\tBaum\n", ["house", "source", "tree"]),
    "word_alone.tsv": ("house\nsource\ntree\n", ["house", "source", "tree"]),
    "ids.csv": ("id,text\n7,house\n8,tree\n", ["house", "tree"]),
    "pandas.csv": (",text\n0,house\n1,tree\n", ["house", "tree"]),
    "one_name.csv": ("text\nhouse\n", ["house"]),
    "label_again.tsv": ("Superb\tgood\nI like it a lot.\tgood\n", ["Superb", "I like it a lot."]),
    "quoted_commas.csv": ('"Yes, Al.",Ja\n"No, Al.",Nein\n', ["Yes, Al.", "No, Al."]),
    "indented.txt": ("\thouse\n\ttree\nbush\n", ["\thouse", "\ttree", "bush"]),
    "indented.tsv": ("\thouse\n\ttree\n", ["house", "tree"]),
    "no_spaces.tsv": ("行け。\tOff you go.\n行け。\tGo on now.\n", ["行け。", "行け。"]),
    "joined.csv": ("id,source\n1,a\nid,source\n2,b\n", ["a", "", "b"]),
}
UNCLEAR_TABLES = {
    "languages.csv": "en,de\nhouse,Haus\n",
    "joined_languages.csv": "en,de\nhouse,Haus\nen,de\ntree,Baum\n",
    "two_sources.csv": "question,text\nhouse,Haus\n",
    "one_known.tsv": "zh\tvi\n你好\tXin chào\n",
    "odd_names.tsv": "Englisch\tDeutsch\n" + LONG,
    "long_names.tsv": "Our wording\tTheir wording\n" + LONG,
    "odd_name.csv": "Satz\nA small red house.\n",
    "above_labels.tsv": "Wort\tArt\n" + "Haus\tNomen\nRot\tFarbe\n" * 3,
    "above_numbers.tsv": "Wort\tNote\n" + "".join(f"Haus\t{n}.5\n" for n in range(5)),
    "above_lower_case.tsv": "Englisch\tDeutsch\n" + "".join(f"{c}\tHaus\n" for c in "abcde"),
    "named_ids.csv": "id,tweet\nq1,house\n",
    "ids_last.csv": "Satz,id\nhouse,1\n",
    "above.tsv": "a\tb\nsource\ttarget\nc\td\n",
    "numbered.tsv": "1\thouse\n2\ttree\n",
    "listed.txt": "1.\thouse\n2.\ttree\n",
    "labels_first.tsv": "ham\tSee you at ten.\nspam\tWin a new car!\n" * 2,
    "commas.tsv": "source,target\na,b\n",
    "commas.csv": "Hello, Tom.\nBye, Ann.\n",
    "sum.csv": "Hi, Al.\nNo, Ann.\nPay 1,000.\n",
    "partly_indented.tsv": "\tred house\ntree\nbush\n",
    "products.csv": "id,text,price\n1,house,2\n",
}


@pytest.mark.parametrize("name", CLEAR_TABLES)
def test_a_table_that_shows_its_sources_needs_no_key(write, name):
    text, sources = CLEAR_TABLES[name]
    assert [source for source, _ in read(write(name, text), prediction=True)] == sources


@pytest.mark.parametrize("name", UNCLEAR_TABLES)
def test_a_table_that_could_mean_two_things_is_refused(write, name):
    path = write(name, UNCLEAR_TABLES[name])
    with pytest.raises(InputError, match=f"{name}.*`source_field`"):
        read(path, prediction=True)
    if name not in ("commas.csv", "sum.csv"):  # with targets, a comma must be the delimiter
        with pytest.raises(InputError, match=name):
            read(path)


def test_naming_one_of_two_columns_settles_both(write):
    path = write("a.tsv", "en\tde\nred\trot\n")
    assert read(path, source_field="de") == read(path, target_fields=["en"]) == [("rot", ["red"])]
    assert read(path, prediction=True, target_fields=["en"]) == [("rot", ["red"])]
    assert read(path, source_field=1) == [("de", ["en"]), ("rot", ["red"])]
    with pytest.raises(InputError, match="'id', 'text'.*`source_field`"):
        read(write("a.csv", "id,text\n1,house\n"))


def test_a_template_leaves_a_plainly_named_target(write):
    path = write("a.csv", "label,text\n1,house\n")
    assert read(path, prediction=True, fields=["text"]) == [("house", ["1"])]


def test_named_fields_give_way_only_to_a_plain_file_of_pairs(write):
    named = {"source_field": "english", "target_fields": ["german"]}
    assert read(write("a.tsv", TSV), **named) == PAIRS
    assert read(write("b.tsv", "source\ttarget\n" + TSV), **named) == PAIRS
    for header in ("text\tlabel\n", "english\tgerman text\n"):
        with pytest.raises(InputError, match="`source_field`"):
            read(write("c.tsv", header + TSV), **named)
    with pytest.raises(InputError, match="'body', 'source'"):
        read(write("d.csv", "body,source\nA film.,forum\n"), prediction=True, fields=["text"])


def test_the_key_source_serves_unless_another_text_could_be_meant():
    entry = FileFormat().entry({"source": "A film.", "id": "a", "stars": 4}, ["text"])
    assert entry.values == ["A film."] and entry.is_whole
    assert entry.others == {"id": "a", "stars": 4}
    with pytest.raises(InputError, match='a.jsonl, line 2: .*no "text".*body, source'):
        FileFormat().entry({"body": "A film.", "source": "forum"}, ["text"], "a.jsonl", 2)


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


def test_a_further_target_field_must_be_in_some_record(write):
    path = write("a.jsonl", '{"source": "a", "r0": "b", "r1": "x"}\n{"source": "c", "r0": "d"}')
    assert read(path, target_fields=["r0", "r1"]) == [("a", ["b", "x"]), ("c", ["d"])]
    with pytest.raises(InputError, match='no record has the "r_1" of `target_field`'):
        read(path, target_fields=["r0", "r_1"])


@pytest.mark.parametrize(
    "target", ['{"name": "Zoë", "price": 1.50, "tags": [true, null]}', '[{"text": "a"}, {"b": 1}]']
)
def test_an_object_is_its_json(write, target):
    path = write("a.jsonl", f'{{"source": "a", "target": {target}}}')
    assert read(path) == [("a", [target])]
    assert list(read_texts(path)) == ["a", target]


@pytest.mark.parametrize(
    "answers, targets",
    [
        (["x", "y"], ["x", "y"]),
        ([{"text": "x", "answer_start": 0}, {"text": "y", "answer_start": 2}], ["x", "y"]),
        ([{"text": "x"}], ["x"]),
        ({"text": ["x", "y"], "answer_start": [0, 2]}, ["x", "y"]),
        ({"text": [], "answer_start": []}, ["unanswerable"]),
        ([], ["unanswerable"]),
    ],
)
def test_every_form_of_answers(write, answers, targets):
    path = write("a.jsonl", json.dumps({"source": "a", "answers": answers}))
    assert read(path) == [("a", targets)]


def test_a_label_stored_as_a_float_is_spelt_as_the_labels_are(write):
    path = write("a.csv", "text,label\na,1.0\nb,0\nc,1.5\n")
    assert read(path, labels=["0", "1"]) == [("a", ["1"]), ("b", ["0"]), ("c", ["1.5"])]
    assert read(path)[0] == ("a", ["1.0"])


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


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_streams(write, indent):
    draw = random.Random(0)
    texts = ["x" + "".join(draw.choices('é"\\],{', k=draw.randrange(15))) for _ in range(300)]
    content = json.dumps([{"source": text, "target": 1} for text in texts], indent=indent)
    pairs = FileFormat().read(write("a.json", content[:-1] + " "))
    read_so_far = [next(pairs) for _ in texts]
    assert [pair.values[0] for pair in read_so_far] == texts
    assert read_so_far[-1].line == (2 + 4 * 299 if indent else 1)
    with pytest.raises(InputError, match="lacks a comma or its end"):
        next(pairs)


def test_an_array_may_be_longer_than_the_limit_of_a_record(write):
    texts = [letter * (RECORD_LIMIT // 3) for letter in "abcdefghij"]
    rows = [{"source": text, "target": 1} for text in texts]
    found = FileFormat().read(write("a.json", json.dumps(rows, indent=1)))
    assert [(row.line, *row.values) for row in found] == list(zip(range(2, 42, 4), texts))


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
    fields = ["title", "question", "context"]
    answered = ("Hues|Grass?|Grass is green.", ["green", "green"])
    assert read(path, fields=fields) == [answered, ("Hues|Sky?|Grass is green.", ["unanswerable"])]
    assert read(path, fields=fields, no_answer="-")[1][1] == ["-"]
    assert read(path, fields=fields, no_answer=None) == [answered]
    with pytest.raises(InputError, match="id, title, context, question, answers.*source_template"):
        read(path)


def test_parquet_as_the_hub_writes_it(tmp_path):
    answers = {"text": ["b", "c"], "answer_start": [0, 1]}
    rows = [{"q": "a", "answers": answers, "label": 1, "day": datetime.date(2020, 1, 2)}] * 300
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=100)
    assert read(path, source_field="q") == [("a", ["b", "c"])] * 300
    entry = next(FileFormat("q").read(str(path)))
    assert entry.others == {"answers": answers, "label": 1, "day": "2020-01-02"}
    assert "b" in read_texts(path)


def test_parquet_numbers_keep_their_digits_and_a_map_is_an_object(tmp_path):
    scores = pyarrow.array([3.8, 5, float("nan"), None], "float32")
    maps = pyarrow.array([[("en", "a")]] * 4, pyarrow.map_(pyarrow.string(), pyarrow.string()))
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"source": list("abcd"), "target": scores, "map": maps})
    pyarrow.parquet.write_table(table, path)
    assert read(path) == [("a", ["3.8"]), ("b", ["5.0"])]
    with pytest.raises(InputError, match='"map" holds .* not text'):
        read(path, source_field="map")
    assert read(path, source_field="map.en", target_fields=["map"])[0] == ("a", ['{"en": "a"}'])


def test_parquet_names_its_classes(tmp_path):
    import datasets

    features = {"source": datasets.Value("string"), "target": datasets.ClassLabel(names=["n", "p"])}
    rows = {"source": list("abc"), "target": [1, 0, -1]}
    path = str(tmp_path / "a.parquet")
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(path)
    assert read(path) == read(path, labels=["n", "p"]) == [("a", ["p"]), ("b", ["n"])]
    assert read(path, labels=["0", "1"]) == [("a", ["1"]), ("b", ["0"])]
    assert list(read_texts(path)) == ["a", "p", "b", "n", "c"]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_a_table(tmp_path):
    rows = [["Hues"], [], [None, "Text", "label"], [None, " red ", 1], [None, 0.5, True], [None]]
    path = workbook(tmp_path / "a.XLSX", notes=[["Read me first."]], data=rows)
    assert read(path) == [("red", ["1"]), ("0.5", ["true"])]
    assert list(read_texts(path))[:5] == ["Read me first.", "Hues", "Text", "label", "red"]


def test_an_opendocument_sheet_is_a_table(tmp_path):
    space = "urn:oasis:names:tc:opendocument:xmlns"
    names = " ".join(f'xmlns:{name}="{space}:{name}:1.0"' for name in ("office", "table", "text"))
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    cells = ("".join(map(cell.format, line.split("\t"))) for line in TSV.splitlines())
    rows = "".join(f"<table:table-row>{row}</table:table-row>" for row in cells)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {names}><office:body><office:spreadsheet><table:table "
            f'table:name="a">{rows}</table:table></office:spreadsheet></office:body>'
            "</office:document-content>",
        )
    assert read(tmp_path / "a.ods") == PAIRS


def test_two_sheets_of_data_need_the_key(tmp_path):
    sheets = {name: [["source", "target"], [name, "x"]] for name in ("train", "test")}
    path = workbook(tmp_path / "a.xlsx", **sheets)
    assert read(path, sheet="test") == [("test", ["x"])]
    for keys in ({}, {"sheet": "dev"}):
        with pytest.raises(InputError, match="(?=.*'train', 'test').*`sheet`"):
            read(path, **keys)


def test_a_formula_without_a_result_is_not_an_empty_source(tmp_path):
    rows = [["source", "target", "sum"], ["a", "b", "=1+1"], ['=A2&"c"', "d"]]
    with pytest.raises(InputError, match="line 3: column 0 holds a formula"):
        read(workbook(tmp_path / "a.xlsx", data=rows))


BAD_FILES = {
    "empty.tsv": ("", "is empty"),
    "header_only.csv": ("source,target\n", "is empty"),
    "stray_tab.tsv": (TSV + "a\tb\tc\n", "line 3: .*3 columns.*stray tab"),
    "first_row.tsv": ("a\tb\tc\n" + TSV, "line 1: .*3 columns"),
    "stray_comma.csv": ("source,target\nyes, please,ja\n", "line 2: .*double quotes"),
    "three.csv": ("id,en,de\n1,a,b\n", "'id', 'en', 'de'.*`source_field`"),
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
    "text.xlsx": (TSV, "cannot be read as a workbook"),
    "moved.csv": ("id,source,target,note\n1,a,b,\n2,yes, please,ja,\n", "line 3: .*double quotes"),
    "text.parquet": (TSV, "not a whole Parquet file"),
    "squad.json": ('{"data": [{"paragraphs": [{"context": "a"}]}]}', "SQuAD.*qas"),
    "strings.json": ('["a"]', "not a JSON object"),
    "typo.json": ('[\n{"source": "a",\n"target" "b"}]', "line 3: .*not valid JSON"),
    "last_comma.json": ('[{"source": "a", "target": "b"},\n]', "line 2: .*not valid JSON"),
    "two_arrays.json": ("[]\n[]", "line 2: .*something follows"),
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
        FileFormat(**options)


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
