"""Signals, and what `--recover` does after them, after a change of data, and after the end."""

import json
import shlex
import shutil
import signal

import pytest
from allennlp.training import TrainerCallback

from support.runs import assert_same_weights, metrics_of, train, trained

# Two epochs of four steps.
SETTINGS = {
    "data_loader": {"batch_size": 4, "shuffle": True},
    "model.metrics": [],
    "model.module.dropout": 0.2,
    "trainer.num_epochs": 2,
    "trainer.callbacks": ["signal_once"],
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
        pytest.param(signal.SIGTERM, 2, True, marks=pytest.mark.classic),
        (signal.SIGINT, 6, True),
        (signal.SIGTERM, 4, False),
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
    for name in ("metrics_epoch_0.json", "metrics.json"):
        losses = [json.loads((r / name).read_text())["training_loss"] for r in (run, whole)]
        assert losses[0] == pytest.approx(losses[1])


def test_recovering_a_finished_run_keeps_its_metrics(whole, tmp_path, tiny_checkpoint, pairs_file):
    run = shutil.copytree(whole, tmp_path / "run")
    trained(run, tiny_checkpoint, pairs_file, SETTINGS, "--recover")
    assert metrics_of(run) == metrics_of(whole)


def test_recovery_refuses_changed_data_until_told(tmp_path, tiny_checkpoint, pairs_file):
    run, data = tmp_path / "run", shutil.copy(pairs_file, tmp_path / "pairs.tsv")
    SignalOnce.plan = signal.SIGINT, 1, True
    train(run, tiny_checkpoint, data, SETTINGS)
    data.write_bytes(b"".join(reversed(data.read_bytes().splitlines(keepends=True))))

    message = train(run, tiny_checkpoint, data, SETTINGS, "--recover").stderr.splitlines()[-1]
    assert f"has changed since this run began ({data})" in message
    (run / "data_digests.json").unlink()
    trained(run, tiny_checkpoint, data, SETTINGS, "--recover")
