import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from allennlp.common.util import find_open_port

from allennlp_t5heads.compat.serialization import load_tensors
from support.runs import (
    alone,
    assert_same_weights,
    in_processes,
    live_run,
    metrics_of,
    uneven_pairs,
)

GROUPS = [
    [[r"^t5\.decoder\.final"], {"requires_grad": False}],
    [[r"^t5\.encoder\.final"], {"lr": 0}],
]
# One step an epoch. Plain SGD, because Adam and clipping would hide a wrongly scaled gradient.
WHOLE_BATCH = {
    "model.module.dropout": 0,
    "trainer.num_epochs": 2,
    "trainer.optimizer": {"type": "sgd", "lr": 0.1, "parameter_groups": GROUPS},
    "trainer.no_grad": [r"^t5\.encoder\.blocks\.0"],
    "model.regularizer": {"regexes": [[r"^t5\.lm_head", {"type": "l2", "alpha": 0.01}]]},
    "trainer.grad_norm": False,
    "data_loader.batch_sampler.batch_size": 16,
    "validation_data_loader.batch_size": 7,  # unpadded, the shards would give 2 batches and 1
}


@pytest.fixture(scope="module")
def odd_pairs(tmp_path_factory):
    return uneven_pairs(tmp_path_factory.mktemp("odd"), 15)


@pytest.fixture(scope="module")
def one_and_two(tmp_path_factory, tiny_checkpoint, odd_pairs):
    """The same run in one process, and in two."""
    folder = tmp_path_factory.mktemp("distributed")
    in_processes(folder / "two", tiny_checkpoint, odd_pairs, WHOLE_BATCH)
    return alone(folder / "one", tiny_checkpoint, odd_pairs, WHOLE_BATCH), folder / "two"


def test_two_processes_take_the_steps_of_one(one_and_two):
    one, two = one_and_two
    for name in ("model_state_e1_b0.th", "model_state_e2_b0.th"):
        assert_same_weights(two / name, one / name, tolerance=1e-5)
    with pytest.raises(AssertionError):  # a step is far larger than that tolerance
        assert_same_weights(two / "model_state_e1_b0.th", two / "best.th", tolerance=1e-3)


def test_names_match_the_same_weights_in_two_processes(one_and_two):
    first, second = (load_tensors(one_and_two[1] / f"model_state_e{n}_b0.th") for n in (1, 2))
    held = "t5.encoder.blocks.0", "t5.decoder.final", "t5.encoder.final"
    unchanged = {name for name in first if first[name].equal(second[name])}
    assert unchanged == {name for name in first if name.startswith(held)}


def test_two_processes_validate_as_one_does(one_and_two):
    one, two = map(metrics_of, one_and_two)
    assert one["validation_chrf"] > 0
    for name in ("validation_bleu", "validation_chrf", "validation_perplexity"):
        assert two[name] == pytest.approx(one[name], rel=1e-4)


def test_two_nodes_take_the_steps_of_one_process(one_and_two, tmp_path, tiny_checkpoint, odd_pairs):
    address = {"primary_address": "127.0.0.1", "primary_port": find_open_port()}
    overrides = {**WHOLE_BATCH, "distributed": {"cuda_devices": [-1], "num_nodes": 2, **address}}

    def node(rank):
        arguments = tiny_checkpoint, odd_pairs, overrides, "--node-rank", rank
        in_processes(tmp_path / str(rank), *arguments)
        return tmp_path / str(rank)

    with ThreadPoolExecutor(2) as pool:
        for run in pool.map(node, (0, 1)):
            assert (run / "model.tar.gz").exists()
            assert_same_weights(run / "best.th", one_and_two[0] / "best.th", 1e-5)


def test_a_run_that_was_killed_while_first_reading_its_data_recovers(
    one_and_two, tmp_path, tiny_checkpoint, odd_pairs
):
    shutil.copy(one_and_two[1] / "config.json", tmp_path)
    in_processes(tmp_path, tiny_checkpoint, odd_pairs, WHOLE_BATCH, "--recover")
    assert_same_weights(tmp_path / "best.th", one_and_two[1] / "best.th")


def test_a_hangup_has_the_processes_save_and_stop(tmp_path, tiny_checkpoint, odd_pairs):
    with live_run(tmp_path, tiny_checkpoint, odd_pairs, WHOLE_BATCH, "distributed") as process:
        process.send_signal(signal.SIGHUP)
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGHUP
    assert "Saved a checkpoint" in errors and "To go on" in errors


def test_the_processes_end_with_a_killed_parent(tmp_path, tiny_checkpoint, odd_pairs):
    with live_run(tmp_path, tiny_checkpoint, odd_pairs, WHOLE_BATCH, "distributed") as process:
        process.kill()
        errors = process.communicate()[1]  # The pipes close when the last process has gone.
    assert "Saved a checkpoint" not in errors and not (tmp_path / "model.tar.gz").exists()


def test_the_processes_share_the_rows_and_recover_exactly(tmp_path, tiny_checkpoint, odd_pairs):
    overrides = {
        "model.module.dropout": 0.2,
        "model.metrics": [],
        "model.checkpoint_wrapper": {"type": "torch"},
        "model.scheduled_sampling": {"type": "exponential", "k": 0.7},
        "data_loader.batch_sampler.batch_size": 2,
        "trainer.num_epochs": 1,
        "trainer.moving_average": {"type": "exponential"},
        "trainer.checkpointer.save_every_num_batches": 3,
    }
    whole, arguments = tmp_path / "whole", (tiny_checkpoint, odd_pairs, overrides)
    in_processes(whole, *arguments)
    state = load_tensors(whole / "training_state_e1_b0.th")
    assert state["learning_rate_scheduler"]["steps"] == 4  # one process would take 8

    # The second process was killed in the last save, which the first had finished.
    run = shutil.copytree(whole, tmp_path / "killed")
    (run / "random_state_w1_e1_b0.th").unlink()
    (run / "best.th").unlink()
    in_processes(run, *arguments, "--recover")

    for rank in (0, 1):
        log = (run / f"out_worker{rank}.log").read_text()
        assert re.search(r"Recovering from \S+model_state_e0_b3.th", log)
    assert_same_weights(run / "best.th", whole / "best.th")
