"""`evaluate` and `compare`, through the command."""

import json
import math
from pathlib import Path

import pytest
import sacrebleu
from sklearn.metrics import precision_recall_fscore_support

from allennlp_t5heads import T5HeadsPredictor
from support.texts import PAIRS

SOURCES, TARGETS = map(list, zip(*PAIRS))
LABELS = {"0": "Haus", "big_dog": "Hund", "2": "Katze"}
ROWS = [
    {"id": f"r{number}", "text": text, "kind": list(LABELS)[number % 3], "log_prob": "mine"}
    for number, text in enumerate(SOURCES)
]
SHORT = json.dumps({"model.beam_search.max_steps": 8, "model.beam_search.beam_size": 2})


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def two_tasks(run_allennlp, tiny_config, pairs_file, tmp_path_factory):
    """An archive with a classifying and a translating part, from a run that read few rows."""
    folder = tmp_path_factory.mktemp("two_tasks")
    (folder / "kinds.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"kinds": str(folder / "kinds.jsonl"), "de": str(pairs_file)}
    kinds = {"source_template": "Was? {text}", "target_field": "kind", "target_labels": LABELS}
    overrides = {
        "dataset_reader.parts": {"kinds": kinds, "de": {"source_prefix": "de: "}},
        "dataset_reader.max_instances": 4,
        "data_loader": {"batch_size": 3, "shuffle": True, "drop_last": True},
        "train_data_path": data,
        "validation_data_path": data,
    }
    config = tiny_config(folder, metrics=["accuracy", "chrf"])
    result = run_allennlp("train", config, "-s", folder / "run", "-o", json.dumps(overrides))
    assert result.returncode == 0, result.stderr
    return folder / "run" / "model.tar.gz", data


@pytest.fixture(scope="module")
def evaluated(run_allennlp, tmp_path_factory):
    def evaluate(model, data, *flags):
        folder = tmp_path_factory.mktemp("evaluated")
        outputs = ["--output-file", folder / "s.json", "--examples-output-file", folder / "e.jsonl"]
        result = run_allennlp("evaluate", model, data, *outputs, *flags)
        assert result.returncode == 0, result.stderr
        scores = json.loads((folder / "s.json").read_text())
        return result.stdout, scores, lines_of(folder / "e.jsonl")

    return evaluate


@pytest.mark.parametrize("metrics", [["chrf", "rouge"], []])
def test_evaluate_prints_its_scores_and_writes_a_line_for_each_example(
    evaluated, tiny_archive, pairs_file, metrics
):
    flags = ["--batch-size", 3, "-o", json.dumps({"model.metrics": metrics})]
    printed, scores, examples = evaluated(tiny_archive, pairs_file, *flags)

    shown = {line.split()[0]: float(line.split()[1]) for line in printed.splitlines()}
    assert shown == pytest.approx(scores, abs=0.006)
    assert ("nrefs:1" in printed) == bool(metrics)
    predictor = T5HeadsPredictor.load(tiny_archive)
    column = {key: [example[key] for example in examples] for key in examples[0]}
    assert column["id"] == list(range(1, len(PAIRS) + 1)) and column["source"] == SOURCES
    assert column["references"] == [[target] for target in TARGETS]
    assert column["prediction"] == predictor.generate(SOURCES)
    assert column["log_prob"] == pytest.approx(predictor.score(SOURCES, TARGETS), abs=1e-3)
    surprisal = -sum(column["log_prob"]) / sum(column["tokens"])
    assert scores["perplexity"] == pytest.approx(math.exp(surprisal))
    assert scores["loss"] == pytest.approx(surprisal)


def test_a_whole_test_set_is_scored_with_its_labels_and_parts(evaluated, two_tasks):
    archive, data = two_tasks
    printed, scores, examples = evaluated(archive, json.dumps(data), "--plot", "labels.svg")

    assert [e["part"] for e in examples] == ["kinds"] * len(ROWS) + ["de"] * len(PAIRS)
    kinds = examples[: len(ROWS)]
    assert [(e["id"], e["label"], e["fields"]) for e in kinds] == [
        (row["id"], row["kind"], {"kind": row["kind"], "log_prob": "mine"}) for row in ROWS
    ]
    assert all(LABELS[e["predicted_label"]] == e["prediction"] for e in kinds)
    sides = [[e[key] for e in kinds] for key in ("label", "predicted_label")]
    rates = precision_recall_fscore_support(*sides, labels=list(LABELS), zero_division=0)
    table = [line.replace(" - ", " 0.0 ").split() for line in printed.splitlines()]
    for label, *shares, count in zip(LABELS, *rates):
        assert [label, *(f"{100 * share:.1f}" for share in shares), f"{count:.0f}"] in table
    assert {"kinds_accuracy", "de_chrf", "de_perplexity"} <= scores.keys()
    assert "big_dog" in Path("labels.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "key, count",
    [
        ("dataset_reader.max_instances", 2 + 2),
        ("dataset_reader.parts.de.max_instances", len(ROWS) + 2),
        ("data_loader.batches_per_epoch", 2 * 3),
    ],
)
def test_a_limit_that_is_asked_for_holds(evaluated, two_tasks, key, count):
    overrides = json.dumps({key: 2})
    assert len(evaluated(two_tasks[0], json.dumps(two_tasks[1]), "-o", overrides)[2]) == count


def test_several_inputs_have_their_own_outputs(run_allennlp, tiny_archive):
    Path("a.tsv").write_text("Size\tGröße\n", encoding="utf-8")
    Path("b.tsv").write_text("One\tEins\nTwo\tZwei\n")
    flags = "--output-file x --predictions-output-file x --auto-names ALL".split()
    result = run_allennlp(
        "evaluate", tiny_archive, "a.tsv,b.tsv", *flags, "--examples-output-file", "a.out,b.out"
    )
    assert result.stdout.startswith("a.tsv:\n") and "\nb.tsv:\n" in result.stdout
    assert [len(lines_of(name)) for name in ("a.out", "b.out")] == [1, 2]
    assert "Größe" in Path("a.preds").read_text(encoding="utf-8")
    assert "bleu" in json.loads(Path("b.outputs").read_text())


@pytest.mark.parametrize(
    "command, part, flags, message",
    [
        ("evaluate", "dr", [], "no part 'dr'"),
        ("evaluate", "de", ["--plot", "labels.png"], "target_labels"),
        ("evaluate", "kinds", ["--plot", "labels.txt"], ".png"),
        ("compare", "dr", [], "no part 'dr'"),
        ("compare", "de", ["-o", '{"data_loader.shuffle": true}'], "--batch-size"),
        ("compare", "de", ["--samples", "5"], "from 100"),
        ("compare", "de", ["--metrics", "pearson"], "needs numbers"),
    ],
)
def test_mistakes_are_named(run_allennlp, two_tasks, pairs_file, command, part, flags, message):
    start = ["evaluate"] if command == "evaluate" else ["t5heads", "compare", two_tasks[0]]
    result = run_allennlp(*start, two_tasks[0], json.dumps({part: str(pairs_file)}), *flags)
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1]
    assert not result.stdout and not list(Path().iterdir())


def test_compare_gives_evaluates_scores(
    run_allennlp, evaluated, tiny_archive, make_checkpoint, pairs_file
):
    models = tiny_archive, make_checkpoint("t5")
    result = run_allennlp("t5heads", "compare", *models, pairs_file, "--json", "-o", SHORT)
    found = json.loads(result.stdout)
    assert list(found) == ["perplexity", "bleu", "chrf"]
    for side, model in zip(("first", "second"), models):
        _, scores, examples = evaluated(model, pairs_file, "-o", SHORT)
        expected = pytest.approx({name: scores[name] for name in found}, rel=1e-5)
        assert {name: found[name][side] for name in found} == expected
        texts = [example["prediction"] for example in examples]
        assert found["chrf"][side] == sacrebleu.corpus_chrf(texts, [TARGETS]).score
    first, second, low, high, p = found["perplexity"].values()
    assert low < second - first < high and 0 < p <= 1


def test_a_base_model_takes_the_others_task(run_allennlp, two_tasks, tiny_checkpoint):
    archive, data = two_tasks
    result = run_allennlp("t5heads", "compare", tiny_checkpoint, archive, json.dumps(data))
    assert "takes the other's" in result.stderr
    rows = {line.split()[0]: line.split() for line in result.stdout.splitlines() if line}
    assert {"kinds_accuracy", "de_chrf"} <= rows.keys() and "bleu" not in rows
    assert rows["perplexity"][-1] == "second" and rows["Examples:"][1] == f"{2 * len(PAIRS)}."
    base = T5HeadsPredictor.load(tiny_checkpoint, prefix="de: ")
    tokens = sum(map(len, base.reader.encode_targets(TARGETS)))
    expected = math.exp(-sum(base.score(SOURCES, TARGETS)) / tokens)
    assert float(rows["de_perplexity"][1]) == pytest.approx(expected, rel=1e-4)


def test_an_export_reads_the_fields_that_its_archive_does(run_allennlp, two_tasks):
    archive, data = two_tasks
    run_allennlp("t5heads", "export", archive, "exported")
    flags = [json.dumps(data), "--json", "--metrics", "accuracy", "--samples", 100]
    found = json.loads(run_allennlp("t5heads", "compare", archive, "exported", *flags).stdout)
    assert len(found) == 6
    assert all(score["first"] == pytest.approx(score["second"]) for score in found.values())
    result = run_allennlp("evaluate", "exported", json.dumps({"de": data["de"]}))
    assert "accuracy" in result.stdout and "bleu" not in result.stdout


def test_a_target_that_is_no_number_is_found_before_the_model_runs(
    run_allennlp, tiny_config, tiny_archive, tmp_path, monkeypatch
):
    Path("a.tsv").write_text("source\ttarget\nOne\t1\nTwo\ttwo\n")
    monkeypatch.setattr("allennlp_t5heads.model.T5HeadsModel._read_tokens", None)
    keys = json.dumps({"model.metrics": ["pearson"], "validation_data_path": "a.tsv"})
    for command in (
        ["train", tiny_config(tmp_path), "-s", "run"],
        ["evaluate", tiny_archive, "a.tsv"],
        ["t5heads", "compare", tiny_archive, tiny_archive, "a.tsv"],
    ):
        assert "a.tsv, line 3: `pearson`" in run_allennlp(*command, "-o", keys).stderr


def test_models_with_other_limits_are_compared_on_whole_targets(
    run_allennlp, tiny_config, tiny_archive, pairs_file, tmp_path
):
    cut = json.dumps({"dataset_reader.target_max_tokens": 3})
    run_allennlp("train", tiny_config(tmp_path, metrics=[]), "-s", "cut", "-o", cut)
    flags = ["--json", "--metrics"]
    result = run_allennlp("t5heads", "compare", tiny_archive, "cut", pairs_file, *flags)
    predictor = T5HeadsPredictor.load("cut")
    tokens = sum(map(len, predictor.model.tokenizer.encode(TARGETS)))
    expected = math.exp(-sum(predictor.score(SOURCES, TARGETS)) / tokens)
    assert json.loads(result.stdout)["perplexity"]["second"] == pytest.approx(expected, rel=1e-4)


def test_bleus_tokenizer_is_needed_only_to_score(
    run_allennlp, tiny_config, tiny_archive, pairs_file, tmp_path
):
    overrides = ["-o", json.dumps({"model.bleu_tokenizer": "chinese"})]
    for command in ["train", tiny_config(tmp_path), "-s", "run"], ["evaluate", tiny_archive, "x"]:
        assert "`bleu_tokenizer`" in run_allennlp(*command, *overrides).stderr.splitlines()[-1]
    result = run_allennlp("predict", tiny_archive, pairs_file, "--use-dataset-reader", *overrides)
    assert result.stdout.count("predicted_text") == len(PAIRS)


def test_another_kind_of_model_keeps_allennlps_flags(run_allennlp):
    Path("train.txt").write_text("big###A dog###N\n")
    Path("test.txt").write_text("große###A Kuh###N\nbig###A\ndog###N\n", encoding="utf-8")
    embedding = {"tokens": {"type": "embedding", "embedding_dim": 2}}
    config = {
        "dataset_reader": {"type": "sequence_tagging"},
        "train_data_path": "train.txt",
        "model": {
            "type": "simple_tagger",
            "text_field_embedder": {"token_embedders": embedding},
            "encoder": {"type": "pass_through", "input_dim": 2},
        },
        "data_loader": {"batch_sampler": {"type": "bucket", "batch_size": 1}},
        "trainer": {"num_epochs": 1, "optimizer": "adam", "cuda_device": -1},
    }
    Path("config.json").write_text(json.dumps(config))
    run_allennlp("train", "config.json", "-s", "run")
    command = "evaluate run/model.tar.gz test.txt --batch-size 2 --predictions-output-file p"
    for flags, ids in ([], [1, 1]), (["--extend-vocab"], [4, 5]):  # 1 is the unknown word
        run_allennlp(*command.split(), *flags)
        first, _ = lines_of("p")
        assert first["tokens"]["tokens"]["tokens"][0] == ids
    assert "große" in Path("p").read_text(encoding="utf-8")


def test_a_stock_t5_is_scored_whole_and_lends_its_task(
    run_allennlp, evaluated, tiny_config, tiny_checkpoint, pairs_file, tmp_path
):
    name = str(tiny_checkpoint)
    pretrained = {"type": "pretrained_transformer", "model_name": name}
    reader = {
        "type": "seq2seq",
        "source_tokenizer": pretrained,
        "source_token_indexers": {"tokens": pretrained},
        "source_max_tokens": 4,
        "max_instances": 3,
    }
    for side in ("source", "target"):
        reader.update({f"{side}_add_start_token": False, f"{side}_add_end_token": False})
    overrides = json.dumps({"dataset_reader": reader})
    run_allennlp("train", tiny_config(tmp_path, type="t5"), "-s", "run", "-o", overrides)
    _, scores, examples = evaluated("run/model.tar.gz", pairs_file)
    assert "BLEU" in scores and [e["references"][0] for e in examples] == TARGETS

    result = run_allennlp("t5heads", "compare", name, "run/model.tar.gz", pairs_file, "--json")
    surprisal = -sum(T5HeadsPredictor.load(name, source_max_tokens=4).score(SOURCES, TARGETS))
    expected = math.exp(surprisal / sum(example["tokens"] for example in examples))
    assert json.loads(result.stdout)["perplexity"]["first"] == pytest.approx(expected, rel=1e-4)
