"""What `train`, `evaluate` and `predict` show."""

import json
import shutil
import subprocess

import pytest

from allennlp_t5heads import T5HeadsPredictor
from support.runs import assert_same_weights, metrics_of, names_in, train, trained
from support.texts import PAIRS

TWO_EPOCHS = {"trainer.num_epochs": 2, "data_loader": {"batch_size": 4, "shuffle": True}}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory, tiny_checkpoint, pairs_file):
    run = tmp_path_factory.mktemp("shown") / "my run"
    result = train(run, tiny_checkpoint, pairs_file, TWO_EPOCHS)
    assert result.returncode == 0, result.stderr
    return run, result


def test_a_short_run_fits_a_screen_and_the_log_has_the_rest(shipped):
    run, result = shipped
    assert len((result.stdout + result.stderr).splitlines()) < 45
    assert f"{len(PAIRS)} pairs read" in result.stderr and "3 heads of 8" in result.stdout
    log = (run / "out.log").read_text()
    assert "trainer.optimizer.lr" in log and "Best epoch" in log


def test_each_epoch_has_a_row_after_one_for_the_untrained_model(shipped):
    run, result = shipped
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith("      ")]
    names = ["metrics_before_training.json", "metrics_epoch_0.json", "metrics_epoch_1.json"]
    for epoch, name in enumerate(names):
        metrics = json.loads((run / name).read_text())
        assert rows[epoch][0] == str(epoch)
        assert rows[epoch][2] == f"{metrics['validation_loss']:.3f}"
        assert f"{metrics['validation_chrf']:.2f}" in rows[epoch]
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_examples_are_the_archived_model_s(shipped):
    run, result = shipped
    source, reference = PAIRS[0]
    (prediction,) = T5HeadsPredictor.load(run / "model.tar.gz").generate([source])
    assert f"source  {source}\n    before  " in result.stdout
    assert f"prediction  {prediction}\n reference  {reference}\n" in result.stdout


def test_the_report_does_not_change_the_training(shipped, tmp_path, tiny_checkpoint, pairs_file):
    overrides = {**TWO_EPOCHS, "trainer.callbacks": []}
    run = trained(tmp_path / "run", tiny_checkpoint, pairs_file, overrides)
    assert_same_weights(run / "best.th", shipped[0] / "best.th")


def test_the_ending_says_how_to_free_space_and_averaging_still_works(
    shipped, run_allennlp, tmp_path
):
    original, result = shipped
    assert f"Best epoch: {metrics_of(original)['best_epoch'] + 1} " in result.stdout
    assert f"Wrote {original / 'model.tar.gz'} " in result.stdout
    run = shutil.copytree(original, tmp_path / "my run")
    (line,) = [line for line in result.stdout.splitlines() if " rm " in line]
    subprocess.run(line[line.index("rm ") :].replace(str(original), str(run)), shell=True)
    assert names_in(run, "training_state*") == []
    average = run_allennlp("t5heads", "average", run, tmp_path / "mean.tar.gz", "--last", 2)
    assert "model_state_e1_b0.th, model_state_e2_b0.th" in average.stdout
    again = run_allennlp("train", run / "config.json", "-s", run, "--recover")
    assert "already finished" in again.stderr and metrics_of(run) == metrics_of(original)


@pytest.mark.parametrize("level, is_long", [("", False), ("INFO", True)])
def test_any_config_is_readable_unless_asked(run_allennlp, tiny_config, tmp_path, level, is_long):
    env = {"ALLENNLP_LOG_LEVEL": level}
    result = run_allennlp("train", tiny_config(tmp_path), "-s", tmp_path / "run", env=env)
    assert "train loss" in result.stdout
    assert (len((result.stdout + result.stderr).splitlines()) > 25) == is_long


def test_another_kind_of_model_keeps_allennlp_s_logs(run_allennlp, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text('{"text": "a b", "label": "x"}\n')
    embedder = {"token_embedders": {"tokens": {"embedding_dim": 2}}}
    config = {
        "dataset_reader": {"type": "text_classification_json", "tokenizer": "whitespace"},
        "train_data_path": str(data),
        "model": {
            "type": "basic_classifier",
            "text_field_embedder": embedder,
            "seq2vec_encoder": {"type": "boe", "embedding_dim": 2},
        },
        "data_loader": {"batch_size": 1},
        "trainer": {"num_epochs": 1, "optimizer": "adam"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = run_allennlp("train", tmp_path / "config.json", "-s", tmp_path / "run")
    assert "trainer.num_epochs = 1" in result.stdout and "Try it" not in result.stdout
    scores = tmp_path / "scores.json"
    result = run_allennlp("evaluate", tmp_path / "run/model.tar.gz", data, "--output-file", scores)
    assert (
        "Finished evaluating" in result.stderr and json.loads(scores.read_text())["accuracy"] == 1
    )


def test_a_silent_predict_prints_only_warnings(run_allennlp, tiny_archive, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"source": "Hello"}\n')
    flags = ["--silent", "--output-file", tmp_path / "out.jsonl"]
    result = run_allennlp("predict", tiny_archive, tmp_path / "in.jsonl", *flags)
    assert (result.returncode, result.stdout) == (0, "")
    assert all(line.startswith("Warning: ") for line in result.stderr.splitlines())
