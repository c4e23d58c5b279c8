"""`t5heads_fsdp` over gloo, against the same runs without it."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from allennlp.common.util import find_open_port
from torch.torch_version import TorchVersion

from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.compat.serialization import load_tensors
from support.runs import (
    alone,
    assert_same_weights,
    in_processes,
    live_run,
    metrics_of,
    names_in,
    train,
    uneven_pairs,
)

# One step an epoch. Plain SGD, because Adam would hide a wrongly scaled gradient.
WHOLE_BATCH = {
    "model.module.dropout": 0,
    "trainer.num_epochs": 2,
    "trainer.optimizer": {"type": "sgd", "lr": 0.1},
    "trainer.grad_norm": True,
    "data_loader.batch_sampler.batch_size": 16,
}
EVERY_TERM = {
    **WHOLE_BATCH,
    "trainer.optimizer": {
        "type": "sgd",
        "lr": 0.1,
        "parameter_groups": [[[r"^t5\.decoder\.final"], {"requires_grad": False}]],
    },
    "trainer.no_grad": [r"^t5\.encoder\.blocks\.1"],
    "trainer.grad_norm": 2.0,
    "model.regularizer": {"regexes": [[r"lm_head|\.wo\.", {"type": "l2", "alpha": 0.01}]]},
    "model.label_smoothing": 0.1,
    "model.disagreement": {"terms": ["output", "position"]},
    "model.beam_search.max_steps": 12,
    "validation_data_loader.batch_size": 2,  # The last batch of two processes is one filler.
}


def sharded(processes, **keys):
    keys.update(cuda_devices=[-1] * processes, ddp_accelerator={"type": "t5heads_fsdp"})
    return {"distributed": keys}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return uneven_pairs(tmp_path_factory.mktemp("sharding"), 7)


@pytest.fixture(scope="module")
def one_and_three(tmp_path_factory, tiny_checkpoint, data):
    """Three processes divide no side of this model's matrices but one."""
    folder = tmp_path_factory.mktemp("three")
    printed = in_processes(folder / "three", tiny_checkpoint, data, {**EVERY_TERM, **sharded(3)})
    return alone(folder / "one", tiny_checkpoint, data, EVERY_TERM), folder / "three", printed


def test_sharded_steps_are_those_of_one_process(one_and_three):
    one, three, _ = one_and_three
    for name in ("model_state_e1_b0.th", "model_state_e2_b0.th"):
        assert_same_weights(three / name, one / name, tolerance=1e-5)
    with pytest.raises(AssertionError):  # a step is far larger than that tolerance
        assert_same_weights(three / "model_state_e1_b0.th", three / "best.th", tolerance=1e-3)


def test_searches_of_different_lengths_score_as_in_one_process(one_and_three):
    one, three = map(metrics_of, one_and_three[:2])
    assert one["validation_chrf"] > 0
    for name in ("validation_bleu", "validation_chrf", "validation_perplexity"):
        assert three[name] == pytest.approx(one[name], rel=1e-4)
    assert " before  " in one_and_three[2] and "prediction  " in one_and_three[2]


def test_the_archive_and_the_average_are_the_ordinary_ones(one_and_three, run_allennlp):
    for run in one_and_three[:2]:
        result = run_allennlp("t5heads", "average", run, run / "mean.tar.gz", "--from-best", 1)
        assert result.returncode == 0, result.stderr
    for name in ("model.tar.gz", "mean.tar.gz"):
        one, three = (dict(read_checkpoint(run / name).weights) for run in one_and_three[:2])
        torch.testing.assert_close(three, one, rtol=0, atol=1e-5)


def test_two_nodes_train_tied_random_weights_as_one_process_does(tmp_path, make_checkpoint, data):
    model, overrides = make_checkpoint("t5"), {**WHOLE_BATCH, "model.load_weights": False}
    nodes = sharded(1, num_nodes=2, primary_address="127.0.0.1", primary_port=find_open_port())

    def node(rank):
        in_processes(tmp_path / str(rank), model, data, {**overrides, **nodes}, "--node-rank", rank)
        return tmp_path / str(rank)

    one = alone(tmp_path / "one", model, data, overrides)
    with ThreadPoolExecutor(2) as pool:
        for run in pool.map(node, (0, 1)):
            assert (run / "model.tar.gz").exists()
            assert_same_weights(run / "best.th", one / "best.th", 1e-5)


def test_lora_trains_as_in_one_process(tmp_path, tiny_checkpoint, data):
    overrides = {**WHOLE_BATCH, "model.lora": {"rank": 1}}  # One process has no row of A.
    in_processes(tmp_path / "two", tiny_checkpoint, data, {**overrides, **sharded(2)})
    alone(tmp_path / "one", tiny_checkpoint, data, overrides)

    assert all(".lora_" in name for name in load_tensors(tmp_path / "two/best.th"))
    assert_same_weights(tmp_path / "two/best.th", tmp_path / "one/best.th", 1e-5)
    assert metrics_of(tmp_path / "two")["validation_chrf"] == pytest.approx(
        metrics_of(tmp_path / "one")["validation_chrf"]
    )


def test_a_stopped_run_goes_on_to_the_weights_of_unsharded_processes(
    tmp_path, tiny_checkpoint, data
):
    overrides = {
        "model.module.dropout": 0.2,
        "model.metrics": [],
        "model.checkpoint_wrapper": {"type": "torch"},
        "model.scheduled_sampling": {"type": "exponential", "k": 0.7},
        "data_loader.batch_sampler.batch_size": 1,
        "trainer.num_gradient_accumulation_steps": 2,
        "trainer.optimizer": {"type": "t5heads_adamw", "lr": 0.01, "eps": 1e-3},
        "trainer.learning_rate_scheduler": None,
    }
    run, arguments = tmp_path / "sharded", (tiny_checkpoint, data, {**overrides, **sharded(2)})
    with live_run(run, *arguments, "distributed") as process:
        process.send_signal(signal.SIGTERM)
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM and "To go on" in errors
    assert (run / "model.tar.gz").exists()

    states = [load_tensors(file) for file in run.glob("training_state_w1_*.th")]
    embeddings = load_tensors(run / "best.th")["t5.token_embeddings.weight"]
    assert len(states[0]["optimizer"]["state"][0]["exp_avg"]) == len(embeddings) // 2

    epochs = max(state["epochs_completed"] for state in states) + 2
    overrides["trainer.num_epochs"] = epochs
    in_processes(run, tiny_checkpoint, data, {**overrides, **sharded(2)}, "--recover")
    in_processes(tmp_path / "whole", tiny_checkpoint, data, overrides)
    assert "Recovering from" in (run / "out_worker1.log").read_text()
    last = f"model_state_e{epochs}_b0.th"
    assert_same_weights(run / last, tmp_path / "whole" / last, 1e-4)
    assert len(names_in(run, "training_state_*")) == 4


def test_recovery_in_other_processes_is_refused(one_and_three, tmp_path, tiny_checkpoint, data):
    shutil.copy(one_and_three[1] / "config.json", tmp_path)
    overrides = {**EVERY_TERM, **sharded(2)}
    result = train(tmp_path, tiny_checkpoint, data, overrides, "--recover", config="distributed")
    assert "began with another distributed.cuda_devices" in result.stderr


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "on a bfloat16 base"])
def test_the_config_for_mt5_xl_trains(lora, tmp_path, make_checkpoint, data):
    overrides = {"distributed.cuda_devices": [-1, -1], "trainer.num_epochs": 2, "model.lora": lora}
    in_processes(tmp_path, make_checkpoint("mt5"), data, overrides, config="mt5_xl")
    first = json.loads((tmp_path / "metrics_epoch_0.json").read_text())
    assert metrics_of(tmp_path)["validation_perplexity"] < first["validation_perplexity"]
    assert names_in(tmp_path, "training_state_w1_*")


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"distributed.ddp_accelerator": "fairscale_fsdp"}, "type to t5heads_fsdp"),
        ({"trainer.optimizer": "huggingface_adafactor"}, "optimizer huggingface_adafactor"),
        ({"trainer.checkpointer": None}, "Set trainer.checkpointer"),
        ({"trainer.moving_average": {}}, "trainer.moving_average"),
        ({"trainer.callbacks": ["tensorboard"]}, "should_log_parameter_statistics"),
        ({"model.scheduled_sampling": {"k": 5, "top_k": None}}, "top_k of null"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_the_start(
    overrides, message, tmp_path, tiny_checkpoint, data
):
    result = train(tmp_path / "run", tiny_checkpoint, data, overrides, config="mt5_xl")
    assert result.returncode == 1 and message in result.stderr.strip().split("\n")[-1]
    assert not (tmp_path / "run").exists()


def test_an_old_torch_is_refused(tmp_path, tiny_checkpoint, data, monkeypatch):
    monkeypatch.setattr(torch, "__version__", min(torch.__version__, TorchVersion("2.6.0")))
    result = train(tmp_path / "run", tiny_checkpoint, data, {}, config="mt5_xl")
    assert "t5heads_fsdp needs torch 2.7" in result.stderr and "current stack" in result.stderr
