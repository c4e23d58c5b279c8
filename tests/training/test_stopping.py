"""Signals, and what `--recover` does after them, after a change, and after the end."""

import json
import shlex
import shutil
import signal
import tarfile

import pytest
from allennlp.training import TrainerCallback

from allennlp_t5heads.compat.serialization import load_tensors
from support.runs import assert_same_weights, contents, metrics_of, train, trained

# Two epochs of four steps.
SETTINGS = {
    "data_loader": {"batch_size": 4, "shuffle": True},
    "model.metrics": [],
    "model.module.dropout": 0.2,
    "trainer.num_epochs": 2,
    "trainer.callbacks": ["signal_once"],
    "trainer.moving_average": {"type": "exponential", "decay": 0.5},
}


@TrainerCallback.register("signal_once", exist_ok=True)
class SignalOnce(TrainerCallback):
    plan = None

    def on_batch(self, trainer, *args, is_training, **kwargs):
        if self.plan and self.plan[1:] == (trainer._total_batches_completed, is_training):
            number, SignalOnce.plan = self.plan[0], None
            signal.raise_signal(number)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, tiny_checkpoint, pairs_file):
    return trained(tmp_path_factory.mktemp("whole") / "run", tiny_checkpoint, pairs_file, SETTINGS)


@pytest.mark.parametrize(
    "number, step, in_training",
    [
        (signal.SIGTERM, 2, True),
        (signal.SIGINT, 6, True),
        (signal.SIGHUP, 4, False),
    ],
)
def test_a_signal_saves_and_the_printed_command_goes_on_exactly(
    whole, run_allennlp, tmp_path, tiny_checkpoint, pairs_file, number, step, in_training
):
    run, handler = tmp_path / "my run", signal.getsignal(number)
    SignalOnce.plan = number, step, in_training
    result = train(run, tiny_checkpoint, pairs_file, SETTINGS)
    assert result.returncode == 128 + number and signal.getsignal(number) is handler
    assert f"Saved a checkpoint after step {step}." in result.stderr

    command = result.stderr.partition("To go on: allennlp ")[2].splitlines()[0]
    assert run_allennlp(*shlex.split(command)).returncode == 0
    assert_same_weights(run / "model_state_e2_b0.th", whole / "model_state_e2_b0.th")
    assert_same_weights(run / "best.th", whole / "best.th")  # the moving average
    for name in ("metrics_epoch_0.json", "metrics.json"):
        losses = [json.loads((r / name).read_text())["training_loss"] for r in (run, whole)]
        assert losses[0] == pytest.approx(losses[1])


def test_under_nohup_a_run_outlives_its_terminal(tmp_path, tiny_checkpoint, pairs_file):
    SignalOnce.plan = signal.SIGHUP, 1, True
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        trained(tmp_path, tiny_checkpoint, pairs_file, {**SETTINGS, "trainer.num_epochs": 1})
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert SignalOnce.plan is None and metrics_of(tmp_path)["epoch"] == 0


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


@pytest.fixture
def recover(run, run_allennlp):
    def go_on(overrides=None):
        flags = ["-s", run, "--recover", "-o", json.dumps(overrides or {})]
        return run_allennlp("train", run / "config.json", *flags)

    return go_on


def test_recovering_a_finished_run_keeps_its_metrics_and_repairs_its_average(whole, run, recover):
    (run / "best.th").unlink()
    assert recover().returncode == 0 and metrics_of(run) == metrics_of(whole)
    assert_same_weights(run / "best.th", whole / "best.th")
    with pytest.raises(AssertionError):
        assert_same_weights(run / "best.th", run / "model_state_e2_b0.th")


def test_a_finished_run_takes_more_epochs_on_the_longer_runs_schedule(run, recover):
    changes = {
        "trainer.num_epochs": 3,
        "trainer.patience": 5,
        "include_in_archive": ["metrics.json"],
    }
    changes["trainer.checkpointer.save_every_num_batches"] = 1
    assert recover(changes).returncode == 0 and metrics_of(run)["epoch"] == 2
    assert json.loads((run / "config.json").read_text())["trainer"]["num_epochs"] == 3
    with tarfile.open(run / "model.tar.gz") as archive:
        assert json.load(archive.extractfile("metrics.json"))["epoch"] == 2
    # Of twelve steps the first warms up, and the last has a twelfth of the peak rate.
    state = load_tensors(run / "training_state_e2_b4.th")
    assert state["learning_rate_scheduler"]["total_steps"] == 12
    assert state["optimizer"]["param_groups"][0]["lr"] == pytest.approx(3e-4 / 12)


def test_allennlps_schedule_and_checkpointer_take_more_epochs_too(
    tmp_path, tiny_checkpoint, pairs_file
):
    overrides = {**SETTINGS, "trainer.checkpointer": {}, "trainer.num_epochs": 1}
    overrides["trainer.learning_rate_scheduler"] = {"type": "linear_with_warmup", "warmup_steps": 1}
    trained(tmp_path, tiny_checkpoint, pairs_file, overrides)
    first = load_tensors(tmp_path / "best.th")
    overrides["trainer.num_epochs"] = 2
    trained(tmp_path, tiny_checkpoint, pairs_file, overrides, "--recover")
    # On the old schedule the rate would stay 0.
    weights = [load_tensors(tmp_path / f"model_state_e{n}_b0.th") for n in (1, 2)]
    name = "t5.lm_head.weight"
    assert not weights[0][name].equal(weights[1][name])
    average = load_tensors(tmp_path / "best.th")[name]
    assert not average.equal(first[name]) and not average.equal(weights[1][name])


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"trainer.optimizer.lr": 1, "random_seed": 1}, "random_seed, trainer.optimizer.lr"),
        ({"trainer.checkpointer": None}, "another trainer.checkpointer"),
        ({"trainer.num_epochs": 1}, "has reached epoch 2"),
        ({"trainer.patience": 0}, "patience"),
        ({"trainer.no_grad": "embed"}, "must be a list"),
    ],
)
def test_a_change_that_cannot_hold_is_named_and_not_stored(whole, run, recover, change, cause):
    result = recover(change)
    assert result.returncode == 1 and cause in result.stderr.splitlines()[-1]
    assert contents(run, "config.json", "*.th") == contents(whole, "config.json", "*.th")


def test_a_run_that_began_with_an_idle_pattern_recovers(run, recover):
    config = json.loads((run / "config.json").read_text())
    config["trainer"]["no_grad"] = ["LayerNorm"]
    (run / "config.json").write_text(json.dumps(config))
    assert recover({"trainer.num_epochs": 3}).returncode == 0
    assert metrics_of(run)["epoch"] == 2


def test_a_checkpoint_that_trained_other_weights_is_named(run, recover):
    config = json.loads((run / "config.json").read_text())
    config["trainer"]["no_grad"] = ["encoder"]
    (run / "config.json").write_text(json.dumps(config))
    assert "began by training other weights" in recover().stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "deleted, change",
    [
        ("training_state* metrics.json", {}),
        ("*.th metrics.json", {}),
        ("training_state* metrics.json model.tar.gz best.th", {}),
        ("model_state* metrics.json", {}),
        ("training_state*", {"trainer.num_epochs": 3}),
    ],
)
def test_a_run_without_states_does_not_start_again(run, recover, deleted, change):
    for file in contents(run, *deleted.split()):
        (run / file).unlink()
    before, result = contents(run, "*.th", "*.gz", "config.json"), recover(change)
    assert result.returncode == 1 and "cannot go on" in result.stderr.splitlines()[-1]
    assert contents(run, "*.th", "*.gz", "config.json") == before


def test_a_finished_run_without_states_says_so_unless_its_config_asks_for_more(run, recover):
    for file in run.glob("training_state*"):
        file.unlink()
    assert "already finished" in recover().stderr
    config = run / "config.json"
    config.write_text(config.read_text().replace('"num_epochs": 2', '"num_epochs": 3'))
    assert "cannot go on" in recover().stderr


def test_recovery_refuses_changed_data_until_told(tmp_path, tiny_checkpoint, pairs_file):
    run, data = tmp_path / "run", shutil.copy(pairs_file, tmp_path / "pairs.tsv")
    SignalOnce.plan = signal.SIGINT, 1, True
    train(run, tiny_checkpoint, data, SETTINGS)
    data.write_bytes(b"".join(reversed(data.read_bytes().splitlines(keepends=True))))

    message = train(run, tiny_checkpoint, data, SETTINGS, "--recover").stderr.splitlines()[-1]
    assert f"has changed since this run began ({data})" in message
    (run / "data_digests.json").unlink()
    trained(run, tiny_checkpoint, data, SETTINGS, "--recover")
