"""Templates, labels, grouped references, and what a record adds in prediction."""

import json

import pytest

from allennlp_t5heads.errors import InputError

TEMPLATE = "context: {context} question: {question} {{json}}"


def source_ids(instance):
    return list(instance["source_tokens"].token_ids)


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.jsonl", '{"question": "Who?", "context": "Ann {x}.", "target": "Ann"}'),
        ("a.csv", "Question,target,context\nWho?,Ann,Ann {x}.\n"),
    ],
)
def test_a_template_gives_one_source_in_training_and_prediction(make_reader, write, name, text):
    reader = make_reader(source_template=TEMPLATE, source_prefix="say: ")
    filled = "context: Ann {x}. question: Who? {json}"
    (expected,) = reader.tokenizer.encode(["say: " + filled])
    assert [source_ids(instance) for instance in reader.read(write(text, name))] == [expected]
    inputs = [{"question": "Who?", "context": "Ann {x}."}, {"source": filled}, filled]
    assert reader.encode_sources([*inputs, *reader.pairs(write(text, name))]) == [expected] * 4
    with pytest.raises(InputError, match="'Who.' does not have the form"):
        reader.encode_sources(["Who?"])


def test_a_plain_text_fills_a_template_of_one_field(make_reader):
    reader = make_reader(source_template="Is {text} true?")
    sources = [reader.to_pair(text).source for text in ("this", "Is this true?", " ")]
    assert sources == ["Is this true?", "Is this true?", " "]


@pytest.mark.parametrize(
    "first, second, limit, expected",
    [
        ("a" * 5000, "bbb?", 14, "<aaaaaa|bbb?>"),
        ("aa", "b" * 30, 11, "<aa|bbbbb>"),
        ("a" * 30, "b" * 20, 12, "<aaaa|bbbb>"),
        ("aaa", "bbb", 3, "<|"),
    ],
    ids=["first", "second", "both", "no room"],
)
def test_the_longest_field_is_cut(make_reader, make_checkpoint, first, second, limit, expected):
    keys = {"source_template": "<{a}|{b}>", "source_max_tokens": limit}
    reader = make_reader(make_checkpoint("byt5"), **keys)
    assert reader.encode_sources([{"a": first, "b": second}]) == reader.tokenizer.encode([expected])


def test_a_question_at_the_end_survives_in_subwords(make_reader):
    reader = make_reader(source_template="the {context} and {question}", source_max_tokens=30)
    (ids,) = reader.encode_sources([{"context": "red house " * 99, "question": "is it small?"}])
    (text,) = reader.tokenizer.decode([ids])
    assert len(ids) == 30 and text.startswith("the red house") and text.endswith("and is it small?")


@pytest.mark.parametrize(
    "labels, references",
    [
        ({"0": "no", "1": "yes"}, ["yes", "no"]),
        ([0, 1], ["1", "0"]),
        ({"0": "None", "1": "a"}, ["a", "None"]),
    ],
)
def test_labels_stand_for_stored_targets(make_reader, write, labels, references):
    reader = make_reader(target_labels=labels)
    instances = list(reader.read(write("a\t1\nb\t0\n")))
    assert [instance["metadata"]["references"][0] for instance in instances] == references
    assert reader.task.label_texts == references[::-1]
    assert list(instances[0]["target_tokens"].token_ids) == reader.encode_targets(references)[0]
    unlabelled = write("a\t1\nb\t-1\n", "test.tsv")
    with pytest.raises(InputError, match="test.tsv, line 2: .*'-1'.*`target_labels`"):
        next(reader.read(unlabelled))
    assert len(list(reader.for_prediction().read(unlabelled))) == 2


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"source_template": "no field"}, "names no field"),
        ({"source_template": "{a"}, "`source_template` is"),
        ({"source_template": '{"key": {a}}'}, "brace of the text twice"),
        ({"target_labels": ["yes"]}, "two or more"),
        ({"target_labels": ["你", "好"]}, "same tokens"),
        ({"parts": {"de": {"prefix": ""}}}, "`parts.de.prefix` is not a key"),
        ({"parts": ["de"]}, "`parts` is"),
        ({"mixing_temperature": 0}, "1 or more"),
        ({"span_corruption": {"density": 15}}, "between 0 and 1"),
        ({"span_corruption": {"length": 3}}, "`mean_length`"),
        ({"span_corruption": {}, "target_labels": ["a", "b"]}, "its own targets"),
    ],
)
def test_bad_keys_are_refused_with_a_remedy(make_reader, keys, message):
    with pytest.raises(InputError, match=message):
        make_reader(**keys)


def test_a_row_without_a_field_is_named(make_reader, write):
    reader = make_reader(source_template="{a} {b}")
    path = write('{"a": 1, "b": 2, "target": 3}\n{"a": 1, "target": 3}', "a.jsonl")
    with pytest.raises(InputError, match='a.jsonl, line 2: .*no "b".*`source_template`'):
        next(reader.read(path))
    with pytest.raises(InputError, match="data.tsv .*header with 'a' and 'b'"):
        next(reader.read(write("a\ttarget\nx\ty\n")))


def test_rows_of_one_source_are_grouped_for_scoring_and_all_trained_on(make_reader, write):
    reader, path = make_reader(), write("a\tx\nb\ty\na\tz\nb\ty\n")
    grouped = [pair[:2] for pair in reader.for_evaluation().pairs(path)]
    assert grouped == [("a", ["x", "z"]), ("b", ["y"]), ("b", ["y"])]
    assert len(list(reader.read(path))) == 4
    assert len(list(reader.updated(group_by_source=False).for_evaluation().read(path))) == 4


def test_a_record_brings_choices_a_prefix_and_its_other_keys(make_reader, write):
    reader = make_reader().for_prediction()
    others = {"id": 7, "weight": 0.5, "tags": {"a": [True, None]}, "target": {"odd": 1}}
    record = {"source": "a", "choices": ["b", "c"], "target_prefix": "d", **others}
    for instance in [
        reader.text_to_instance(record),
        *reader.read(write(json.dumps(record), "a.json")),
    ]:
        about = instance["metadata"]
        assert (about["choices"], about["target_prefix"]) == (["b", "c"], "d")
        assert json.dumps(about["carried"]) == json.dumps(others)
    (instance,) = reader.read(write("id\tsource\n007\ta\n"))
    assert instance["metadata"]["carried"] == {"id": "007"}
    with pytest.raises(InputError, match='"choices" must be a list'):
        reader.text_to_instance({"source": "a", "choices": "b"})


def test_a_source_field_fills_a_template_of_one_field(make_reader, write):
    reader = make_reader(source_template="Is {text} true?", source_field="claim")
    (pair,) = reader.pairs(write("claim\ttarget\nthis\tyes\n"))
    sources = [reader.to_pair({key: "this"}).source for key in ("claim", "text")]
    assert [pair.source, *sources] == ["Is this true?"] * 3


def test_a_field_that_the_template_reads_is_no_option(make_reader):
    reader = make_reader(source_template="{question} A: {choices.0} B: {choices.1}")
    pair = reader.to_pair({"question": "Grass?", "choices": ["red", "green"]})
    assert (pair.source, pair.choices) == ("Grass? A: red B: green", None)


def test_another_text_called_source_is_not_a_missing_field(make_reader, write):
    reader = make_reader(source_template="Review: {text}").for_prediction()
    rows = [{"text": "Good.", "source": "forum"}, {"body": "Good.", "source": "forum"}]
    assert reader.to_pair(rows[0]).source == "Review: Good."
    with pytest.raises(InputError, match='a.jsonl, line 2: .*"text"'):
        next(reader.read(write("\n".join(map(json.dumps, rows)), "a.jsonl")))


def test_a_target_outside_the_rows_choices_is_not_scored(make_reader, write):
    path = write('{"source": "Grass?", "choices": ["red", "green"], "target": "B"}', "a.jsonl")
    assert len(list(make_reader().read(path))) == 1
    with pytest.raises(InputError, match="line 1: the target 'B' is none of the .choices."):
        next(make_reader().for_evaluation().read(path))


def test_a_typed_end_token_is_no_part_of_a_reference(make_reader, write):
    for keys in ({}, {"target_labels": ["no", "yes"]}):
        (pair,) = make_reader(**keys).pairs(write("Is it so? </s>\tyes </s>\n"))
        assert pair.references == ["yes"]


def test_the_summary_counts_rows_that_are_scored_together(make_reader, write):
    (summary,) = make_reader().for_evaluation().summarize(write("a\tb\nc\td\nc\td\na\te\n"))
    assert summary.pairs == 3 and "one example: line 4. `group_by_source" in str(summary)


def test_a_higher_limit_lets_a_whole_target_be_longer(make_reader, make_checkpoint):
    def length(limit):
        reader = make_reader(make_checkpoint("byt5"), target_max_tokens=limit)
        return len(
            reader.target_ids([reader.with_target(reader.to_pair("a"), "b" * 9000)], True)[0]
        )

    assert length(9001) == 9001
    with pytest.raises(InputError, match="8,192 tokens.*`target_max_tokens`"):
        length(20)
