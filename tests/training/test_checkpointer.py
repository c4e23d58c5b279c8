import json
import math
import os
import shutil
from unittest import mock

import pytest
import torch
from allennlp.training import TrainerCallback

from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.files import new_file
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.training.scheduled_sampling import ExponentialSampling
from support.runs import assert_same_weights, metrics_of, names_in, train, trained
from support.texts import PAIRS

PLAIN = {
    "data_loader": {"batch_size": 16},
    "model.metrics": [],
    "trainer.callbacks": [],
    "trainer.optimizer.lr": 0.01,
}
# Everything that draws random numbers or counts steps: two epochs of three steps.
ELABORATE = {
    **PLAIN,
    "data_loader": {"batch_size": 3, "shuffle": True},
    "validation_data_loader": {"batch_size": 16, "shuffle": True},
    "model.module.dropout": 0.2,
    "model.scheduled_sampling": {"type": "exponential", "k": 0.7},
    "trainer.num_epochs": 2,
    "trainer.num_gradient_accumulation_steps": 2,
    "trainer.checkpointer": {"type": "t5heads", "save_every_num_batches": 2},
}
LAST = "model_state_e2_b0.th"


@TrainerCallback.register("spoil_weights", exist_ok=True)
class SpoilWeights(TrainerCallback):
    def __init__(self, serialization_dir: str, after_step: int):
        super().__init__(serialization_dir)
        self.after_step = after_step

    def on_batch(self, trainer, *args, **kwargs):
        if trainer._total_batches_completed == self.after_step:
            trainer.model.t5.decoder.final_layer_norm.weight.data[0] = float("nan")


def perplexities(*values):
    """Makes successive validations report these values."""
    remaining = iter(values)

    def get_metrics(model, reset=False):
        return {"perplexity": next(remaining)} if reset and not model.training else {}

    return mock.patch.object(T5HeadsModel, "get_metrics", get_metrics)


@pytest.fixture(scope="module")
def killed_runs(tmp_path_factory, tiny_checkpoint, pairs_file):
    """A run, its folder just before each file was put in place, and its sampling's steps."""
    folder = tmp_path_factory.mktemp("killed")
    run, copies = folder / "run", {}

    def copying_first(operation):
        def operate(source, target):
            name = os.path.basename(target)
            if os.path.dirname(target) == str(run) and name.endswith((".th", ".gz")):
                name += "_again" if name in copies else ""
                copies[name] = shutil.copytree(run, folder / name)
            operation(source, target)

        return operate

    schedule = ExponentialSampling.schedule
    with mock.patch.multiple(os, replace=copying_first(os.replace), link=copying_first(os.link)):
        with mock.patch.object(ExponentialSampling, "schedule", autospec=True) as calls:
            calls.side_effect = schedule
            trained(run, tiny_checkpoint, pairs_file, ELABORATE)
    return run, copies, [call.args[1] for call in calls.call_args_list]


@pytest.mark.parametrize(
    "next_file",
    [
        "model_state_e0_b2.th",  # no checkpoint is whole yet
        "random_state_w0_e1_b0.th",
        "best.th",  # the first epoch is saved, and there is no best.th
        "training_state_e1_b2.th",
        "model_state_e2_b0.th",
        "best.th_again",  # the trainer has deleted the old best.th, and no epoch is left
        "model.tar.gz",
    ],
)
def test_a_killed_run_recovers_to_the_same_weights(
    killed_runs, next_file, tiny_checkpoint, pairs_file
):
    whole, copies, _ = killed_runs
    run = trained(copies[next_file], tiny_checkpoint, pairs_file, ELABORATE, "--recover")

    assert_same_weights(run / LAST, whole / LAST)
    assert_same_weights(run / "best.th", whole / "best.th")
    assert names_in(run, "*.th") == names_in(whole, "*.th")
    assert names_in(run, "*partial*") == []
    assert metrics_of(run)["best_validation_perplexity"] == pytest.approx(
        metrics_of(whole)["best_validation_perplexity"]
    )


def test_recovery_spares_what_another_command_is_writing(killed_runs, tmp_path, run_allennlp):
    run = shutil.copytree(killed_runs[0], tmp_path / "run")
    with new_file(run / "answers.txt") as temporary:
        temporary.write_text("Hallo")
        assert run_allennlp("train", run / "config.json", "-s", run, "--recover").returncode == 0
    assert (run / "answers.txt").read_text() == "Hallo"


def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    killed_runs, tmp_path, tiny_checkpoint, pairs_file
):
    whole = killed_runs[0]
    run = shutil.copytree(whole, tmp_path / "run")
    os.truncate(run / LAST, 1000)

    trained(run, tiny_checkpoint, pairs_file, ELABORATE, "--recover")
    assert "Recovering from " + str(run / "model_state_e1_b2.th") in (run / "out.log").read_text()
    assert_same_weights(run / LAST, whole / LAST)


def test_scheduled_sampling_counts_optimiser_steps_not_batches(killed_runs):
    batches = math.ceil(len(PAIRS) / 3)
    expected = [3 * epoch + batch // 2 for epoch in range(2) for batch in range(batches)]
    assert killed_runs[2] == expected


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(
    tmp_path, tiny_checkpoint, pairs_file
):
    overrides = {**PLAIN, "trainer.patience": 1, "trainer.num_epochs": 4}
    arguments = tmp_path / "run", tiny_checkpoint, pairs_file
    with perplexities(5.0, 6.0, 7.0, 1.0):
        run = trained(*arguments, overrides)
        assert "Raise trainer.patience" in train(*arguments, overrides, "--recover").stderr
        assert names_in(run, "model_state*") == ["model_state_e1_b0.th", LAST]
        trained(*arguments, {**overrides, "trainer.patience": 2}, "--recover")

    assert names_in(run, "model_state*")[-1] == "model_state_e3_b0.th"
    assert_same_weights(run / "best.th", run / "model_state_e1_b0.th")


def test_a_longer_run_that_lost_its_states_is_not_called_finished(
    tmp_path, tiny_checkpoint, pairs_file
):
    overrides = {**PLAIN, "trainer.patience": 5, "trainer.num_epochs": 1}
    run, arguments = tmp_path / "run", (tmp_path / "run", tiny_checkpoint, pairs_file)
    config = (trained(*arguments, overrides) / "config.json").read_text()
    longer = {**overrides, "trainer.num_epochs": 4}
    trained(*arguments, longer, "--recover", "--dry-run")
    assert json.loads((run / "config.json").read_text()) == json.loads(config)

    with mock.patch.object(T5HeadsModel, "forward", side_effect=KeyboardInterrupt):
        assert train(*arguments, longer, "--recover").returncode == 130
    for file in run.glob("training_state*"):
        file.unlink()
    assert "cannot go on" in train(*arguments, longer, "--recover").stderr


def test_a_checkpointer_may_be_added_in_recovery(tmp_path, tiny_config, run_allennlp):
    command = ["train", tiny_config(tmp_path), "-s", tmp_path / "run"]
    assert run_allennlp(*command).returncode == 0
    more = {"trainer.num_epochs": 2, "trainer.checkpointer": {"keep_most_recent_by_count": 1}}
    assert run_allennlp(*command, "--recover", "-o", json.dumps(more)).returncode == 0
    assert metrics_of(tmp_path / "run")["epoch"] == 1


def test_validating_every_other_epoch_keeps_the_weights_that_were_validated(
    tmp_path, tiny_checkpoint, pairs_file
):
    callback = {"type": "should_validate_callback", "validation_interval": 2}
    with perplexities(5.0, 6.0):
        trained(tmp_path, tiny_checkpoint, pairs_file, {**PLAIN, "trainer.callbacks": [callback]})
    assert metrics_of(tmp_path)["validation_perplexity"] == 6.0
    assert_same_weights(tmp_path / "best.th", tmp_path / "model_state_e1_b0.th")


def test_it_keeps_what_averaging_needs_and_two_optimiser_states(
    tmp_path, tiny_checkpoint, pairs_file
):
    keys = {"type": "t5heads", "keep_most_recent_by_count": 3, "keep_from_best": 2}
    overrides = {**PLAIN, "trainer.checkpointer": keys, "trainer.num_epochs": 7}
    with perplexities(9.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0):
        run = trained(tmp_path / "run", tiny_checkpoint, pairs_file, overrides)

    assert names_in(run, "model_state*") == [f"model_state_e{e}_b0.th" for e in (2, 3, 5, 6, 7)]
    assert names_in(run, "training_state*") == [f"training_state_e{e}_b0.th" for e in (6, 7)]


def test_deleting_batch_1_spares_batches_10_and_11(tmp_path, tiny_checkpoint, pairs_file):
    keys = {"type": "t5heads", "keep_most_recent_by_count": 11, "save_every_num_batches": 1}
    overrides = {
        **PLAIN,
        "data_loader": {"batch_size": 1, "batches_per_epoch": 11},
        "trainer.checkpointer": keys,
        "trainer.num_epochs": 1,
    }
    run = trained(tmp_path / "run", tiny_checkpoint, pairs_file, overrides)
    assert set(names_in(run, "model_state_e0*")) == {
        f"model_state_e0_b{batch}.th" for batch in range(2, 12)
    }


@pytest.mark.parametrize(
    "after_step, cause",
    [(5, "loss"), (6, "t5.decoder.final_layer_norm.weight is no longer finite")],
    ids=["before a batch", "before a save"],
)
def test_divergence_stops_the_run_and_leaves_the_good_weights(
    after_step, cause, tmp_path, tiny_checkpoint, pairs_file
):
    overrides = {
        **PLAIN,
        "data_loader": {"batch_size": 4},
        "trainer.callbacks": [{"type": "spoil_weights", "after_step": after_step}],
        "trainer.checkpointer": {"type": "t5heads", "save_every_num_batches": 2},
    }
    run = tmp_path / "run"
    result = train(run, tiny_checkpoint, pairs_file, overrides)

    message = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and cause in message and "learning rate" in message
    assert names_in(run, "model_state*")[-1] == "model_state_e1_b0.th"
    assert_same_weights(run / "best.th", run / "model_state_e1_b0.th")
    assert all(torch.isfinite(weight).all() for weight in load_tensors(run / "best.th").values())


def test_a_scheduler_that_computes_with_numpy_recovers(tmp_path, tiny_checkpoint, pairs_file):
    scheduler = {"type": "cosine", "t_initial": 3}
    overrides = {**PLAIN, "trainer.learning_rate_scheduler": scheduler, "trainer.num_epochs": 1}
    run = trained(tmp_path / "run", tiny_checkpoint, pairs_file, overrides)
    state = load_tensors(run / "training_state_e1_b0.th")
    assert type(state["optimizer"]["param_groups"][0]["lr"]) is float
    trained(run, tiny_checkpoint, pairs_file, overrides, "--recover")
