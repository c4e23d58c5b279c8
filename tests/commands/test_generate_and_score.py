"""The `generate` and `score` verbs give what the predictor gives in Python."""

import io
import json
import sys

import pytest

from allennlp_t5heads import T5HeadsPredictor
from support.checkpoint_edits import copy_checkpoint
from support.scoring import score_ids
from support.texts import PAIRS

SOURCES, TARGETS = (list(side) for side in zip(*PAIRS))
TEXTS = SOURCES[:3]
LONG = " ".join(SOURCES * 4)


@pytest.fixture(scope="module")
def predictor(tiny_checkpoint):
    return T5HeadsPredictor.load(tiny_checkpoint)


@pytest.fixture
def write(tmp_path):
    def write_lines(lines, name="in.txt"):
        (tmp_path / name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        return tmp_path / name

    return write_lines


@pytest.fixture
def verb(run_allennlp, tiny_checkpoint):
    """The lines that a verb prints."""

    def run(name, *arguments, model=tiny_checkpoint):
        result = run_allennlp("t5heads", name, model, *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.split("\n")[:-1]

    return run


def as_flags(options):
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        yield from value if isinstance(value, list) else [value]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": 1},
        {"min_steps": 20, "max_steps": 20, "length_penalty": 0.5},
        {"extra_steps": 0},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "seed": 3},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
        {"banned": ["e", "a", "i", "n"]},
        {"choices": ["kalt", "klein"]},
        {"target_prefixes": ["Das", "", "Ein Hund"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_search_flags_are_pythons_options(verb, write, predictor, options):
    options = {"max_steps": 16, **options}
    expected = predictor.generate(TEXTS, **options)
    assert expected != predictor.generate(TEXTS, max_steps=16)
    assert verb("generate", write(TEXTS), *as_flags(options)) == expected


def test_json_has_the_scores_and_the_n_best_list(verb, write, predictor):
    lines = verb("generate", write([*TEXTS, ""]), "--json", "--n-best", 3, "--max-steps", 6)
    *records, blank = map(json.loads, lines)
    assert len(records) == 3 and (blank["text"], len(blank["n_best"])) == ("", 1)
    for source, record in zip(predictor.reader.encode_sources(TEXTS), records):
        n_best = record.pop("n_best")
        assert record == n_best[0]
        assert list(record)[:5] == ["text", "tokens", "score", "log_prob", "truncated"]
        tokens, scores = ([output[key] for output in n_best] for key in ("tokens", "score"))
        assert len(set(map(tuple, tokens))) == 3 and scores == sorted(scores, reverse=True)
        for output, log_prob in zip(n_best, score_ids(predictor, [source] * 3, tokens)):
            assert output["log_prob"] == pytest.approx(log_prob, abs=1e-3)
            assert output["score"] == pytest.approx(log_prob / len(output["tokens"]), abs=1e-3)
            assert output["truncated"] == (output["tokens"][-1] != 1)
            assert [output["text"]] == predictor.model.texts([output["tokens"]])


def test_seeds_and_prefixes_carry_on_from_window_to_window(verb, write, predictor, monkeypatch):
    monkeypatch.setattr("allennlp_t5heads.commands.answering.WINDOW_BATCHES", 1)
    texts, prefixes = TEXTS[:1] * 5, ["", "Das", "", "", "Ein Hund"]
    options = {"top_k": 50, "seed": 1, "max_steps": 10}
    flags = ["--target-prefix-file", write(prefixes, "prefixes.txt"), "--batch-size", 2]
    lines = verb("generate", write(texts), *flags, *as_flags(options))
    assert lines == predictor.generate(texts, target_prefixes=prefixes, **options)
    assert len(set(lines)) == 5


def test_the_generation_config_is_used_on_request(
    verb, write, predictor, tiny_checkpoint, tmp_path
):
    model = copy_checkpoint(tiny_checkpoint, tmp_path / "model")
    (model / "generation_config.json").write_text('{"max_new_tokens": 3, "num_beams": 2}')
    lines = verb("generate", write(TEXTS), "--generation-config", model=model)
    assert lines == predictor.generate(TEXTS, max_steps=3, beam_size=2)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--n-best 2", "Add --json"),
        ("--top-p 0.9 --beam-size 2", "top_p asks for sampling"),
        ("--top-p 2", "top_p is 2.0"),
        ("--beam-size 1001", "from 1 to 1000"),
        ("--top-k 5 --n-best 1001 --json", "from 1 to 1000"),
        ("--part de", "parts are: none"),
        ("--target-prefixes a b", "3 lines, but 2 target prefixes"),
    ],
)
def test_mistaken_flags_are_named(run_allennlp, tiny_checkpoint, write, flags, message):
    result = run_allennlp("t5heads", "generate", tiny_checkpoint, write(TEXTS), *flags.split())
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr


def test_prefixes_left_over_after_standard_input_are_an_error(
    run_allennlp, tiny_checkpoint, monkeypatch
):
    pipe_in(monkeypatch, b"Hello\n")
    flags = ["--target-prefixes", "Das", "Ein", "--max-steps", 6]
    result = run_allennlp("t5heads", "generate", tiny_checkpoint, "-", *flags)
    assert result.returncode == 1 and "fewer lines than its 2 target prefixes" in result.stderr


def test_a_bad_byte_on_line_3001_costs_no_finished_work(
    run_allennlp, tiny_checkpoint, predictor, tmp_path, monkeypatch
):
    data = "".join(SOURCES[n % 16] + "\n" for n in range(3000)).encode() + b"caf\xe9\n"
    inputs, output = tmp_path / "in.txt", tmp_path / "out.txt"
    inputs.write_bytes(data)
    command = ["t5heads", "generate", tiny_checkpoint, "--output", output]
    command += ["--beam-size", 1, "--max-steps", 2]

    with monkeypatch.context() as patch:  # A file is refused before any work is done.
        patch.setattr(T5HeadsPredictor, "load", lambda *args, **keys: pytest.fail("It began."))
        result = run_allennlp(*command, inputs)
    assert result.returncode == 1 and "in.txt, line 3001" in result.stderr
    assert list(tmp_path.iterdir()) == [inputs]

    pipe_in(monkeypatch, data)
    result = run_allennlp(*command, "-")
    assert result.returncode == 1 and "line 3001" in result.stderr and not output.exists()
    assert "out.txt.partial" in result.stderr
    kept = (tmp_path / "out.txt.partial").read_text(encoding="utf-8").split("\n")[:-1]
    assert kept == predictor.generate(SOURCES, beam_size=1, max_steps=2) * (2048 // 16)


def test_score_gives_each_row_its_log_probability_and_token_count(verb, write, predictor):
    sources, targets = SOURCES[:4], TARGETS[:4]
    data = write([*map("\t".join, zip(sources, targets)), "No target\t"], "pairs.tsv")
    log_probs = predictor.score(["de: " + source for source in sources], targets)
    counts = list(map(len, predictor.model.tokenizer.encode(targets)))
    flags = ["--prefix", "de: ", "--batch-size", 2]

    *rows, without = [line.split("\t") for line in verb("score", data, *flags)]
    assert [float(row[0]) for row in rows] == pytest.approx(log_probs, abs=1e-3)
    assert [int(row[1]) for row in rows] == counts and without == ["nan", "0"]
    assert list(map(json.loads, verb("score", data, *flags, "--json"))) == [
        {"log_prob": pytest.approx(log_prob, abs=1e-3), "tokens": count}
        for log_prob, count in zip(log_probs, counts)
    ] + [{"log_prob": None, "tokens": 0}]


def test_score_needs_targets_and_keeps_its_input(run_allennlp, tiny_checkpoint, write):
    command = ["t5heads", "score", tiny_checkpoint]
    assert "has no targets" in run_allennlp(*command, write(TEXTS)).stderr
    data = write(["house\tHaus"], "pairs.tsv")
    assert "is an input" in run_allennlp(*command, data, "--output", data, "--force").stderr
    assert data.read_text() == "house\tHaus\n"


@pytest.mark.parametrize("limit", [None, 5])
def test_only_a_limit_that_was_asked_for_cuts_and_never_a_target(
    verb, write, predictor, tiny_checkpoint, limit
):
    (whole,) = predictor.model.tokenizer.encode([LONG])
    kept = [*whole[:-1][: limit and limit - 1], whole[-1]]
    assert len(whole) > 512
    cut_otherwise = whole if limit else [*whole[:511], whole[-1]]
    right, wrong = score_ids(predictor, [kept, cut_otherwise], [whole] * 2)
    expected = pytest.approx(right, rel=1e-5)
    assert wrong != expected and wrong != pytest.approx(right, abs=1e-3)

    loaded = T5HeadsPredictor.load(tiny_checkpoint, source_max_tokens=limit, target_max_tokens=3)
    assert loaded.score([LONG], [LONG]) == [expected]
    flags = ["--json", *(["--source-max-tokens", limit] if limit else [])]
    (line,) = verb("score", write([f"{LONG}\t{LONG}"], "long.tsv"), *flags)
    cut = {"source_truncated": True} if limit else {}
    assert json.loads(line) == {"log_prob": expected, "tokens": len(whole), **cut}
    lines = verb("generate", write([LONG, "a"]), *flags, "--max-steps", 2)
    assert [json.loads(line)["source_truncated"] for line in lines] == [bool(limit), False]


@pytest.mark.parametrize(
    "theirs, ours", [("--num-beams", "--beam-size"), ("--max-new-tokens", "--max-steps")]
)
def test_a_flag_with_transformers_name_gets_ours(run_allennlp, theirs, ours):
    result = run_allennlp("t5heads", "generate", "model", "in.txt", theirs, 3)
    assert result.returncode == 2 and f"Write {ours} 3." in result.stderr


def test_a_source_past_the_limit_is_refused_before_any_search(
    run_allennlp, tiny_checkpoint, write, monkeypatch
):
    monkeypatch.setattr("allennlp_t5heads.commands.answering.WINDOW_BATCHES", 1)
    lines = write(["a", "b", LONG * 20])
    result = run_allennlp("t5heads", "generate", tiny_checkpoint, lines, "--batch-size", 1)
    assert (result.returncode, result.stdout) == (1, "")
    assert "in.txt, line 3" in result.stderr and "8,192 tokens" in result.stderr
