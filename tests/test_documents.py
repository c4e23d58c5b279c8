"""A text is split without loss, and its answer is that of its sentences, wherever it is asked."""

import json
import random
import re
import textwrap

import pytest

from allennlp_t5heads import T5HeadsPredictor, read_checkpoint
from allennlp_t5heads.data.documents import Document, split, unwrapped
from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.decoding.notices import OutputNotices, problems_of
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import FORMAT_2_DEFAULTS, Task
from support.runs import trained
from support.texts import PAIRS

TRANSLATE = "translate English to German: "
SENTENCES = ["Good morning.", "The house is small.", "Where is the station?", "The water is cold."]
LAYOUT = "  {} {}\r\n\r\n- {}\n\t2. {}\n"
TEXT = LAYOUT.format(*SENTENCES)
SEARCH = {"beam_size": 1, "max_steps": 5, "min_steps": 2}
BITS = [
    *"Word word Dr. U.S. me. 3.14 1. . ! ? ... , ; \" “ ” » ( ) ' - * #".split(),
    *"今天 。 ！ घर । é 😀".split(),
    *[" "] * 12,
    *["\n", "\r\n", "\n\n", "\t", "\xa0", "\u2028", "\u3000", "\0", "\x1c", "e\u0301", "\ufeff"],
]


@pytest.fixture(scope="module")
def predictor(tiny_checkpoint):
    return T5HeadsPredictor.load(tiny_checkpoint, prefix=TRANSLATE)


def test_splitting_and_joining_lose_no_character():
    draw = random.Random(0)
    for size in [*range(200), 1500, 3000]:
        bits = BITS if size % 3 else [bit for bit in BITS if bit.splitlines() == [bit]]
        text, limit = "".join(draw.choices(bits, k=size)), draw.choice([4, 20, 10_000])
        language = draw.choice(["", "German"])
        pieces, gaps = split(text, language, lambda piece, limit=limit: len(piece) <= limit)
        assert "".join(gap + piece for gap, piece in zip(gaps, [*pieces, ""])) == text
        assert not any(map(str.isalpha, "".join(gaps)))
        assert all(len(piece) <= limit for piece in pieces)
        assert all(line.splitlines() == [line] for line in map(unwrapped, pieces))
        joined = Document([[]] * len(pieces), gaps).joined(pieces)
        assert joined.replace(" ", "") == text.replace(" ", "")
        assert re.findall(r"(?m)^ *", joined) == re.findall(r"(?m)^ *", text)


@pytest.mark.parametrize(
    "language, marked",
    [
        ("", "Dr. Smith came.|Please start without me.|Sorry!"),
        ("", 'He said "Go home.|It is late."|"Why?" she asked.'),
        ("German", "Er kam am 3. Oktober.|Gut."),
        ("", "|".join(SENTENCES * 30)),
    ],
)
def test_where_sentences_end(language, marked):
    assert split(marked.replace("|", " "), language)[0] == marked.split("|")


PROSE = [
    "The well-known house at the end of the street was sold last week to a family from Dublin.",
    "They asked Dr. Smith whether the water is cold in the morning.",
    "It is.",
]


@pytest.mark.parametrize("margin, end", [("", "\n"), ("    ", "\r\n"), ("> ", "\n")])
def test_wrapped_prose_is_read_in_whole_sentences(margin, end):
    for width in range(42, 100):
        lines = textwrap.wrap(
            " ".join(PROSE), width, initial_indent=margin, subsequent_indent=margin
        )
        pieces, gaps = split(end.join(["Dear Anna,", *lines, "", "Yours", "Tom"]))
        assert list(map(unwrapped, pieces)) == ["Dear Anna,", *PROSE, "Yours", "Tom"], width
        assert gaps[:2] + gaps[-3:] == ["", end + margin, 2 * end, end, ""]
        assert set(gaps[2:-3]) <= {" ", end + margin}


@pytest.mark.parametrize(
    "lines",
    [
        ["The morning comes across the hills and lights the sleeping town,",
         "And all the birds along the river wake and rise and sing",
         "Until the evening comes again and lays the daylight down."],
        ["the water is cold", "and the house is small", "so we go home."],
        ["Bring these with you when you come to the office:", "a passport", "a pen"],
        ["- the parcel that has arrived at the office this morning", "- the letter from Anna."],
        ["# A heading that is as long as a line of the text below it", "and a line of text."],
        ["how do I find the way to the station from the house", "where is the cold water kept"],
    ],
)  # fmt: skip
def test_lists_and_verse_keep_their_lines(lines):
    assert split("\n".join(lines))[0] == [line.lstrip("-# ") for line in lines]


def test_a_wrapped_sentence_is_answered_as_one(predictor):
    (whole,) = predictor.generate(PROSE[:1], **SEARCH)
    wrapped = textwrap.fill(PROSE[0], 50)
    assert predictor.generate([f"{wrapped}\n{wrapped}"], **SEARCH) == [f"{whole}\n{whole}"]
    assert unwrapped("well-\n  known 你\n好 a\r\nb") == "well-known 你好 a b"


def test_tabs_lettered_items_and_numbers_keep_their_layout(predictor):
    first, second = predictor.generate(SENTENCES[:2], **SEARCH)
    layouts = ["(a) {}\nb) {}", "{}\t{}", "12.50\n\n13.00"]
    found = predictor.generate([layout.format(*SENTENCES) for layout in layouts], **SEARCH)
    assert found == [layout.format(first, second) for layout in layouts]


def test_an_error_names_the_text_and_not_the_sentence(predictor):
    impossible = {"source": "Hello.", "regex": "a"}
    with pytest.raises(InputError, match="In texts, line 2: No output is allowed"):
        predictor.generate([TEXT, impossible], **SEARCH)


def test_the_outputs_script_decides_on_a_space():
    assert Document([[], []], split("Hello. Go.")[1]).joined(["你好!", "走。"]) == "你好!走。"
    assert Document([[], []], split("你好。走。")[1]).joined(["Hello.", "Go."]) == "Hello. Go."


@pytest.mark.parametrize(
    "keys, source, before",
    [
        ({"source_prefix": TRANSLATE}, "A", TRANSLATE),
        ({}, f"{TRANSLATE}A", TRANSLATE),
        ({}, "Translate to French:\nA", "Translate to French:\n"),
        ({}, "<2zh_Hant> A", "<2zh_Hant> "),
        ({"source_prefix": "<2de> "}, "A", "<2de> "),
        ({"source_prefix": "fix: ", "split": "sentences"}, "A", "fix: "),
        ({"source_prefix": "summarize: "}, f"{TRANSLATE}A", None),
        ({"source_prefix": "translate English to SQL: "}, "A", None),
        ({"source_prefix": TRANSLATE, "split": "none"}, "A", None),
        ({"source_prefix": TRANSLATE, "target_labels": ["a", "b"]}, "A", None),
    ],
)
def test_which_sources_are_split(keys, source, before):
    frame = Task().updated(keys).frame([source])
    assert (frame and frame[:3]) == (before and (before, "A", ""))
    assert FORMAT_2_DEFAULTS.frame([source]) is None


def test_a_documents_output_is_that_of_its_sentences(predictor):
    options = {**SEARCH, "beam_size": 2, "n_best": 2}
    (joined,) = predictor.search([TEXT], **options)
    assert len(joined) == 2 and joined[0].score >= joined[1].score
    for output, own in zip(joined, zip(*predictor.search(SENTENCES, **options))):
        assert output.text == LAYOUT.format(*(each.text for each in own))
        assert output.tokens == [token for each in own for token in each.tokens]
        assert output.score == pytest.approx(sum(each.score for each in own) / 4, abs=1e-4)
        assert len(output.token_log_probs) == len(output.tokens)
        assert sum(output.token_log_probs) == pytest.approx(output.log_prob)
        assert output.log_prob == pytest.approx(sum(each.log_prob for each in own), abs=1e-4)


def test_a_prefix_begins_the_first_sentence_and_whole_outputs_read_whole_sources(
    predictor, tiny_checkpoint
):
    alone = predictor.generate(SENTENCES, target_prefixes=["Das", "", "", ""], **SEARCH)
    assert predictor.generate([TEXT], target_prefixes="Das", **SEARCH) == [LAYOUT.format(*alone)]
    whole = T5HeadsPredictor.load(tiny_checkpoint, prefix=TRANSLATE, split="none")
    assert predictor.score([TEXT], ["Das Haus"]) == whole.score([TEXT], ["Das Haus"])
    choices = ["Das Haus", "Guten Morgen"]
    assert predictor.search([TEXT], choices=choices) == whole.search([TEXT], choices=choices)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 3}])
def test_a_stream_gives_the_same_text(predictor, options):
    pieces = list(predictor.stream(TEXT * 2, **SEARCH, **options))
    assert len(pieces) > 1
    assert ["".join(pieces)] == predictor.generate([TEXT * 2], **SEARCH, **options)


def test_no_length_cuts_a_document_short(predictor, tiny_checkpoint, caplog):
    limited = T5HeadsPredictor.load(tiny_checkpoint, prefix="<2de> ", source_max_tokens=20)
    (question,) = limited.questions(["the house is small, " * 20], SearchOptions())
    sources = [request.source for request in question.requests]
    assert max(map(len, sources)) <= 20
    assert " ".join(limited.model.texts(sources)).count("small") == 20
    assert not limited.search([TEXT], **SEARCH)[0][0].source_truncated
    assert "source(s) truncated" not in caplog.text
    (question,) = predictor.questions([TEXT * 400], SearchOptions())
    assert len(question.requests) == 1600
    with pytest.raises(InputError, match="over the limit"):
        predictor.score([TEXT * 400], ["Das Haus"])


def test_every_command_splits(run_allennlp, predictor, tiny_checkpoint, tmp_path):
    def run(*arguments):
        result = run_allennlp(*arguments)
        assert result.returncode == 0, result.stderr
        return result

    archive, data = tmp_path / "model.tar.gz", tmp_path / "data.jsonl"
    run("t5heads", "import", tiny_checkpoint, archive, "--prefix", TRANSLATE)
    (output,) = predictor.search([TEXT], **SEARCH)[0]
    data.write_text(json.dumps({"source": TEXT, "target": output.text}))
    search = ["-o", json.dumps({"model.beam_search": SEARCH, "model.metrics": ["accuracy"]})]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SEARCH.items()]

    for reading in [], ["--use-dataset-reader"]:
        run("predict", archive, data, "--output-file", tmp_path / "out.jsonl", *search, *reading)
        line = json.loads((tmp_path / "out.jsonl").read_text())
        assert (line["predicted_text"], line["predictions"]) == (output.text, output.tokens)
    run("evaluate", archive, data, "--output-file", tmp_path / "scores.json", *search)
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] > 0
    generate = ["t5heads", "generate", archive, data, "--json", *flags]
    assert json.loads(run(*generate).stdout)["text"] == output.text
    assert len(json.loads(run(*generate, "--split", "none").stdout)["tokens"]) <= 5
    assert re.search(r'split +"sentences"', run("t5heads", "inspect", archive).stdout)
    run("t5heads", "export", archive, tmp_path / "export")
    assert "one sentence at a time" in (tmp_path / "export" / "README.md").read_text()

    (tmp_path / "lines.txt").write_text("Good morning.\nHello.\fThank you.\n")
    result = run("t5heads", "generate", archive, tmp_path / "lines.txt", *flags)
    assert len(result.stdout.splitlines()) == 2
    assert "1 output(s) had line breaks, which became spaces, first on line 2" in result.stderr


def test_training_on_paragraphs_keeps_them_whole(tiny_checkpoint, pairs_file, tmp_path):
    paragraphs = tmp_path / "paragraphs.tsv"
    paragraphs.write_text("".join(f"{en} {en}\t{de} {de}\n" for en, de in PAIRS[:4]), "utf-8")
    data = {"long": str(paragraphs), "short": str(pairs_file)}
    overrides = {
        "dataset_reader.source_prefix": TRANSLATE,
        "dataset_reader.parts": {"long": {}, "short": {}},
        "train_data_path": data,
        "validation_data_path": data,
        "trainer.num_epochs": 1,
        "trainer.callbacks": [],
    }
    run = trained(tmp_path / "run", tiny_checkpoint, pairs_file, overrides)
    assert read_checkpoint(run).task.part("long").split == "none"
    records = [{"source": TEXT, "part": name} for name in data]
    asked = T5HeadsPredictor.load(run / "model.tar.gz").questions(records, SearchOptions())
    assert [len(question.requests) for question in asked] == [1, 4]


@pytest.mark.parametrize(
    "source, tokens, text, problems",
    [
        ([5], [2, 6], "\ufffdsterreich", ["unknown_token"]),
        ([5], [9, *[6, 7, 8] * 3, 1], "", ["repeating"]),
        ([5], [6] * 8, "", ["repeating"]),
        ([5], [6, 7] * 3, "", []),
        ([5], [6, 7, 8, 9, 3, 6, 7, 8, 9, 4, 6, 7, 8, 9], "", []),
        ([3, 4, 5] * 3, [6, 7, 8] * 3, "", []),
    ],
)
def test_problems_are_found_and_counted(source, tokens, text, problems, caplog):
    output = Output(text, tokens, 0.0, 0.0, False)
    assert list(problems_of(Request(source), output)) == problems
    notices = OutputNotices(frozenset())
    notices.observe([[output._replace(problems=problems)], [output]], SearchOptions())
    notices.report()
    assert caplog.text.count("1 of 2 outputs") == len(problems)


def test_a_loop_in_one_sentence_marks_the_document(predictor):
    (output,) = predictor.search([TEXT], beam_size=1, max_steps=20, target_prefixes="Das " * 9)[0]
    assert "repeating" in output.problems
