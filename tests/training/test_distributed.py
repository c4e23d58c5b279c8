import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from allennlp.common.util import find_open_port

from allennlp_t5heads.compat.serialization import load_tensors
from support.runs import assert_same_weights, metrics_of, train_arguments, trained
from support.texts import PAIRS

# One step an epoch. Plain SGD, because Adam and clipping would hide a wrongly scaled gradient.
WHOLE_BATCH = {
    "model.module.dropout": 0,
    "trainer.num_epochs": 2,
    "trainer.optimizer": {"type": "sgd", "lr": 0.1},
    "trainer.grad_norm": False,
    "data_loader.batch_sampler.batch_size": 16,
    "validation_data_loader.batch_size": 7,  # unpadded, the shards would give 2 batches and 1
}


@pytest.fixture(scope="module")
def odd_pairs(tmp_path_factory):
    """15 rows, where every other target is three times as long."""
    path = tmp_path_factory.mktemp("odd") / "pairs.tsv"
    rows = [f"{en}\t{de * (3 if row % 2 else 1)}\n" for row, (en, de) in enumerate(PAIRS[:15])]
    path.write_text("".join(rows), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def one_and_two(tmp_path_factory, tiny_checkpoint, odd_pairs, allennlp_command):
    """The same run in one process, and in two that the real command starts."""
    folder = tmp_path_factory.mktemp("distributed")
    arguments = train_arguments(folder / "two", tiny_checkpoint, WHOLE_BATCH, "distributed")
    env = {"TRAIN": odd_pairs, "DEV": odd_pairs, "OMP_NUM_THREADS": 1}
    result = allennlp_command(*arguments, env=env)
    assert result.returncode == 0, result.stderr[-3000:]
    alone = {**WHOLE_BATCH, "distributed": None}
    trained(folder / "one", tiny_checkpoint, odd_pairs, alone, config="distributed")
    return folder / "one", folder / "two"


def test_two_processes_take_the_steps_of_one(one_and_two):
    one, two = one_and_two
    for name in ("model_state_e1_b0.th", "model_state_e2_b0.th"):
        assert_same_weights(two / name, one / name, tolerance=1e-5)
    with pytest.raises(AssertionError):  # a step is far larger than that tolerance
        assert_same_weights(two / "model_state_e1_b0.th", two / "best.th", tolerance=1e-3)


def test_two_processes_validate_as_one_does(one_and_two):
    one, two = map(metrics_of, one_and_two)
    assert one["validation_chrf"] > 0
    for name in ("validation_bleu", "validation_chrf", "validation_perplexity"):
        assert two[name] == pytest.approx(one[name], rel=1e-4)


def test_two_nodes_take_the_steps_of_one_process(
    one_and_two, tmp_path, tiny_checkpoint, odd_pairs, allennlp_command
):
    address = {"primary_address": "127.0.0.1", "primary_port": find_open_port()}
    overrides = {**WHOLE_BATCH, "distributed": {"cuda_devices": [-1], "num_nodes": 2, **address}}
    env = {"TRAIN": odd_pairs, "DEV": odd_pairs, "OMP_NUM_THREADS": 1}

    def node(rank):
        arguments = train_arguments(tmp_path / str(rank), tiny_checkpoint, overrides, "distributed")
        return allennlp_command(*arguments, "--node-rank", rank, env=env)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(node, (0, 1)))
    for rank, result in enumerate(results):
        assert result.returncode == 0, result.stderr[-3000:]
        assert "local_rank" not in result.stderr
        assert (tmp_path / f"{rank}/model.tar.gz").exists()
        assert_same_weights(tmp_path / f"{rank}/best.th", one_and_two[0] / "best.th", 1e-5)


def test_the_processes_share_the_rows_and_recover_exactly(
    tmp_path, tiny_checkpoint, odd_pairs, allennlp_command
):
    overrides = {
        "model.module.dropout": 0.2,
        "model.metrics": [],
        "model.checkpoint_wrapper": {"type": "torch"},
        "model.scheduled_sampling": {"type": "exponential", "k": 0.7},
        "data_loader.batch_sampler.batch_size": 2,
        "trainer.num_epochs": 1,
        "trainer.checkpointer.save_every_num_batches": 3,
    }

    def train(run, *flags):
        arguments = train_arguments(run, tiny_checkpoint, overrides, "distributed")
        result = allennlp_command(*arguments, *flags, env={"TRAIN": odd_pairs, "DEV": odd_pairs})
        assert result.returncode == 0, result.stderr[-3000:]
        return run

    whole = train(tmp_path / "whole")
    state = load_tensors(whole / "training_state_e1_b0.th")
    assert state["learning_rate_scheduler"]["steps"] == 4  # one process would take 8

    # The second process was killed in the last save, which the first had finished.
    run = shutil.copytree(whole, tmp_path / "killed")
    (run / "random_state_w1_e1_b0.th").unlink()
    (run / "best.th").unlink()
    train(run, "--recover")

    for rank in (0, 1):
        log = (run / f"out_worker{rank}.log").read_text()
        assert re.search(r"Recovering from \S+model_state_e0_b3.th", log)
    assert_same_weights(run / "best.th", whole / "best.th")
