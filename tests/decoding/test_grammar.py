"""`json_schema` and `regex`, against `jsonschema` and `re`."""

import itertools
import json
import random
import re
import shlex
import shutil
import sys

import pytest

from allennlp_t5heads import T5HeadsPredictor
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.decoding import grammar, grammar_source, runners
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.tokenization import TextTokenizer
from allennlp_t5heads.tokenization.extending import extend
from support.searches import with_block
from support.texts import SENTENCES
from support.tokenizer_files import write_tokenizer

pytest.importorskip("llguidance", reason="It does not run on the classic stack.")
jsonschema = pytest.importorskip("jsonschema")

TEXTS = SENTENCES[:2]
SEARCHES = [
    {"beam_size": 1},
    {"beam_size": 1, "repetition_penalty": 1.5},
    {"beam_size": 3, "n_best": 3},
    {"temperature": 3.0, "n_best": 2, "seed": 0},
    {"top_k": 5, "seed": 0},
    {"top_p": 0.9, "seed": 0},
]
PERSON = {
    "type": "object",
    "properties": {"name": {"enum": ["Jörg", "Ann"]}, "age": {"enum": [3, 40]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
LEAVES = [
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 300, "multipleOf": 7},
    {"type": "string", "minLength": 1, "maxLength": 5},
    {"type": "string", "pattern": r"^[A-Z]\d{2}$"},
    {"type": "string", "format": "date"},
    {"enum": ["Das Haus", 'a "b"\n', " größer ", 1.5, None, [1]]},
]


def random_schema(rng, depth=2):
    kind = rng.choice(["object", "object", "array", "anyOf", "leaf"]) if depth else "leaf"
    if kind == "leaf":
        return rng.choice(LEAVES)
    parts = [random_schema(rng, depth - 1) for _ in range(2)]
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": rng.randrange(2), "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": parts}
    names = rng.sample(["a", "ist", "Tür", "x y"], 2)
    closed = {"required": names[: rng.randrange(3)], "additionalProperties": False}
    return {"type": "object", "properties": dict(zip(names, parts)), **closed}


@pytest.fixture(scope="module")
def writers(make_checkpoint, run_allennlp, tmp_path_factory):
    """A predictor that can write JSON, for each way of decoding."""
    folder = tmp_path_factory.mktemp("grammar") / "extended"
    added = run_allennlp(
        "t5heads", "add-tokens", make_checkpoint("t5_v1_1"), folder, "--tokens", *"{}[]\\"
    )
    assert added.returncode == 0, added.stderr
    paths = {name: make_checkpoint(name) for name in ("mt5", "umt5", "byt5")}
    paths["codet5"] = code = write_tokenizer(folder.with_name("codet5"), "codet5")
    config = json.loads((paths["mt5"] / "config.json").read_text())
    (code / "config.json").write_text(
        json.dumps({**config, "eos_token_id": 2, "tokenizer_class": None})
    )
    for weights in paths["mt5"].glob("*.safetensors"):
        shutil.copy(weights, code)
    return {name: T5HeadsPredictor.load(path) for name, path in {**paths, "t5": folder}.items()}


def finished_texts(predictor, **options):
    """The texts of every kind of search that reached their end."""
    found = [predictor.search(TEXTS, **search, **options) for search in SEARCHES]
    for text, (output,) in zip(TEXTS, found[0]):
        assert "".join(predictor.stream(text, **options)) == output.text
    return [each.text for rows in found for row in rows for each in row if not each.truncated]


@pytest.mark.parametrize("family", ["t5", "mt5", "umt5", "byt5", "codet5"])
def test_random_schemas_hold_under_every_search(writers, family):
    rng = random.Random(family)
    for _ in range(5):
        schema = random_schema(rng)
        texts = finished_texts(writers[family], json_schema=schema, max_steps=200)
        assert len(texts) >= 12
        checker = jsonschema.FormatChecker(["date"])
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=checker)


@pytest.mark.parametrize("family", ["t5", "mt5", "umt5", "byt5", "codet5"])
def test_expressions_hold_under_every_search(writers, family):
    patterns = [r"\d{4}", r"Das (Haus|Tür)\.", r"\w{1,4} \W\S", r" ?[^a-m]{2} ?", r"[a[&]/.{3}"]
    for pattern in patterns:
        texts = finished_texts(writers[family], regex=pattern, max_steps=30)
        assert len(texts) >= 12
        assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_the_modules_follow_a_grammar_as_the_engine_does(writers, monkeypatch):
    expected = finished_texts(writers["t5"], json_schema=PERSON)
    monkeypatch.setattr(runners, "chosen_library", lambda: None)
    assert writers["t5"].kernels == "torch"
    assert finished_texts(writers["t5"], json_schema=PERSON) == expected


def test_guessed_tokens_change_nothing(writers, monkeypatch):
    predictor, steps_back = writers["t5"], []
    move = grammar.Cursor._move_to

    def watched(cursor, tokens):
        steps_back.append(tokens[: len(cursor._fed)] != cursor._fed)
        move(cursor, tokens)

    monkeypatch.setattr(grammar.Cursor, "_move_to", watched)
    options = {"regex": r"([a-e]{1,3} ){12}\.", "beam_size": 1}
    alone = [predictor.generate([text], **options)[0] for text in SENTENCES[:6]]
    assert any(steps_back)
    steps_back.clear()
    assert predictor.generate(SENTENCES[:6] * 5, **options) == alone * 5


@pytest.mark.parametrize(
    "kind", ["t5", "mt5", "bpe", "verbatim", "umt5", "madlad", "byt5", "codet5"]
)
def test_the_tokens_that_training_teaches_are_allowed(tmp_path, kind):
    tokenizer = extend(TextTokenizer.load(write_tokenizer(tmp_path, kind)), [*"{}[]\\\n ", "<sep>"])
    value = {"name": 'Das "Haus" <sep> ist 🦙', "rooms": [1, -2.5, {"Tür": None}]}
    compiled = grammar.grammar_for(
        tokenizer, SearchOptions().updated(json_schema={"type": "object"})
    )
    for form in ({}, {"separators": (",", ":")}, {"indent": 2}):
        (tokens,) = tokenizer.encode([json.dumps(value, ensure_ascii=False, **form)])
        assert compiled.cursor(len(tokenizer), "m").can_begin(tokens)
    (tokens,) = tokenizer.encode(['{"a":' + " " * 40])
    assert not compiled.cursor(len(tokenizer), "m").can_begin([*tokens[:-1], tokens[-2]] * 2)


def test_a_grammar_that_allows_the_free_output_changes_nothing(writers):
    predictor = writers["t5"]
    for (free,), text in zip(predictor.search(SENTENCES[:6], beam_size=1, max_steps=8), SENTENCES):
        if predictor.model.tokenizer.sentinel_ids.isdisjoint(free.tokens) and 0 not in free.tokens:
            steered = predictor.search([text], regex="(?s).*", beam_size=1, max_steps=8)
            assert steered == [[free]]
            return
    pytest.fail("Every free output has a hidden token.")


def test_an_output_that_runs_out_of_steps_says_so(writers, caplog):
    ((output,),) = writers["t5"].search(TEXTS[:1], json_schema=PERSON, max_steps=4)
    assert output.truncated and "truncated at max_steps" in caplog.text
    found = writers["t5"].search(TEXTS, regex=r"a|\d{99}", beam_size=40, n_best=40, max_steps=2)
    for outputs in found:
        assert (outputs[0].text, outputs[-1].truncated) == ("a", True)


@pytest.mark.parametrize("search", SEARCHES[:4], ids=str)
def test_a_grammar_combines_with_the_other_rules(writers, search):
    def texts(**options):
        return set(writers["t5"].generate(TEXTS, **search, **options))

    assert texts(regex="Haus|Wasser", banned=["H"]) == {"Wasser"}
    assert texts(regex="Das (Haus|Hund)|Ein Hund", target_prefixes="Ein") == {"Ein Hund"}
    assert min(map(len, texts(regex=r"(\d-){1,9}", min_steps=8, banned=list("12345678")))) >= 8
    assert texts(json_schema={"type": "integer"}, choices=["Haus", "12", "1.5"]) == {"12"}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"json_schema": {}, "regex": "a"}, "Keep one"),
        ({"json_schema": "schema.json"}, "must be a JSON object"),
        ({"json_schema": {"const": float("nan")}}, "must be a JSON object"),
        ({"json_schema": "[" * 50_000}, "must be a JSON object"),
        ({"json_schema": {"const": "a" * 70_000}}, "limit is 65,536"),
        ({"json_schema": '{"items":' * 200 + "{}" + "}" * 200}, "levels deep"),
        ({"json_schema": {"items": {"requried": []}}}, "#/items.*Did you mean required"),
        ({"json_schema": {"uniqueItems": True}}, "cannot follow 'uniqueItems'"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "cannot follow 'x-guidance'"),
        ({"json_schema": {"format": "colour"}}, "format: colour"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"$ref": "other.json"}}, "must point into the schema"),
        ({"json_schema": {"$ref": "#"}}, "no text conforms"),
        ({"json_schema": {"multipleOf": 9999991}}, "up to 1000"),
        ({"json_schema": {"allOf": [{"multipleOf": 97}, {"multipleOf": 0.89}]}}, "up to 1000"),
        ({"json_schema": {"patternProperties": dict.fromkeys(map(str, range(33)), {})}}, "32 may"),
        ({"json_schema": {"enum": [2**63 + 1]}}, r"2\^53"),
        ({"json_schema": {"type": "text"}}, "json_schema cannot be followed"),
        ({"json_schema": False}, "Unsatisfiable"),
        ({"regex": 4}, "must be a regular expression"),
        ({"regex": "a" * 5000}, "limit is 4,096"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"(?=a)a"}, "look-around"),
        ({"regex": "Haus", "target_prefixes": "Das"}, "begins with 'Das'"),
        ({"regex": "Haus", "banned": ["au"]}, "allowed by banned, regex"),
        ({"regex": "a", "min_steps": 5}, "allowed by min_steps, regex"),
        ({"regex": "a", "choices": ["b"]}, "No choice is allowed by regex"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_followed_is_refused(writers, options, message):
    with pytest.raises(InputError, match=message):
        writers["t5"].generate(TEXTS[:1], **options)


def test_a_misshapen_schema_is_refused_in_silence_or_followed(writers, capfd):
    tokenizer, refused = writers["t5"].model.tokenizer, 0
    values = [None, True, -1, 0, 1e-300, 2.5, 2**40, "", "[[", "#a", [], [[]], {}, {"[": 1}]
    for key, value in itertools.product(grammar_source._KEYWORDS, values):
        try:
            options = SearchOptions().updated(json_schema={key: value})
            grammar.grammar_for(tokenizer, options).cursor(len(tokenizer), "m")
        except InputError as error:
            assert error.message.startswith("json_schema") and "llguidance" not in error.message
            refused += 1
    assert refused > 200 and capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"format": "date"}, '"2023-12-31"', '"1900-02-29"'),
        ({"format": "date-time"}, '"2000-02-29T10:00:00Z"', '"2001-02-29T10:00:00Z"'),
        ({"maxLength": 4}, r'"J\u00f6rg"', r'"J\u00f6rgs"'),
        ({"properties": {"a": {"type": "null"}}}, '{"b": 1}', r'{"\u0061": 1}'),
    ],
)
def test_dates_are_real_and_escapes_count_as_their_characters(writers, schema, good, bad):
    options = SearchOptions().updated(json_schema=schema)
    conforms = grammar.grammar_for(writers["t5"].model.tokenizer, options).matches
    assert conforms(good) and not conforms(bad)


def test_references_and_remarks_are_read(writers):
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"a/b": {**PERSON, "title": "Person", "deprecated": True, "x-order": 1}},
        "$ref": "#/$defs/a~1b",
    }
    for text in writers["t5"].generate(TEXTS, json_schema=schema):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "options, lacking",
    [
        ({"json_schema": PERSON}, "{}"),
        ({"json_schema": {"enum": ["Łódź", 'a"b']}}, "\\óŁź"),
        ({"json_schema": {"type": "string", "pattern": r"^a\n²$"}}, "\\²"),
        ({"regex": r"[aŁ]{2}\{\n[一-龥]"}, "\n{一"),
    ],
)
def test_the_suggested_command_cures_a_lack_of_characters(
    make_checkpoint, run_allennlp, tmp_path, monkeypatch, options, lacking
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(f"needs {lacking!r}")) as refusal:
        T5HeadsPredictor.load(make_checkpoint("t5_v1_1")).generate(TEXTS, **options)
    command = shlex.split(refusal.value.message.split("`")[1])
    assert run_allennlp(*command[1:]).returncode == 0
    ((output,),) = T5HeadsPredictor.load("extended").search(TEXTS[:1], **options)
    if "regex" in options:
        assert re.fullmatch(options["regex"], output.text)
    else:
        jsonschema.validate(json.loads(output.text), options["json_schema"])


def test_requests_share_a_compiled_grammar(writers):
    grammar._grammars.cache_clear()
    writers["t5"].generate(TEXTS, json_schema=PERSON)
    writers["t5"].generate(TEXTS, json_schema=json.dumps(PERSON, indent=2))
    assert grammar._grammars.cache_info().misses == 1


def test_a_record_wins_over_an_argument_and_that_over_the_block(make_checkpoint):
    backwards = {**PERSON, "properties": dict(sorted(PERSON["properties"].items()))}
    predictor = with_block(make_checkpoint("mt5"), json_schema=backwards)
    assert list(json.loads(predictor.generate(TEXTS)[0])) == ["name", "age"]
    records = [{"source": "a"}, {"source": "a", "json_schema": {"const": 7}}]
    assert predictor.generate([*records, {"source": "a", "regex": "c"}], regex="b") == [*"b7c"]
    assert predictor.predict_json(records[1])["predicted_text"] == "7"
    with pytest.raises(InputError, match="line 2: regex is 5"):
        predictor.generate([records[0], {"source": "a", "regex": 5}])


def test_generate_takes_a_schema_from_a_file_or_as_text(make_checkpoint, run_allennlp, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    (tmp_path / "schema.json").write_text(json.dumps(PERSON, indent=2), "utf-8-sig")
    command = ["t5heads", "generate", make_checkpoint("mt5"), tmp_path / "in.txt"]
    lines = run_allennlp(*command, "--json-schema", tmp_path / "schema.json").stdout.splitlines()
    assert [list(json.loads(line)) for line in lines] == [["name", "age"]] * 2
    assert run_allennlp(*command, "--json-schema", '{"const": 7}').stdout == "7\n7\n"
    assert run_allennlp(*command, "--regex", "ja").stdout == "ja\nja\n"


def test_without_the_library_the_options_are_refused(tiny_checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InputError, match="not on the classic one"):
        T5HeadsPredictor.load(tiny_checkpoint).generate(TEXTS, regex="never compiled")


def test_a_target_named_regex_is_no_option(tiny_checkpoint):
    reader = T5HeadsReader(str(tiny_checkpoint), target_field="regex").for_prediction()
    assert reader.to_pair({"source": "digits", "regex": r"\d+"}).grammar is None
