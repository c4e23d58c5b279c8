"""Training runs from the shipped configs, and what they leave in their folders."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from allennlp_t5heads.compat.serialization import load_tensors
from support.commands import run_allennlp, start_allennlp

CONFIGS = Path(__file__).parents[2] / "training_configs"


def train_arguments(run, model, overrides, config="flan_t5_small"):
    """The command line that trains a shipped config on `model`, with a short search."""
    overrides = {
        "dataset_reader.model_name": str(model),
        "model.model_name": str(model),
        "model.beam_search.max_steps": 6,
        **overrides,
    }
    return ["train", CONFIGS / f"{config}.jsonnet", "-s", run, "-o", json.dumps(overrides)]


def train(run, model, data, overrides, *flags, config="flan_t5_small"):
    arguments = train_arguments(run, model, overrides, config)
    return run_allennlp(*arguments, *flags, env={"TRAIN": data, "DEV": data})


def trained(run, *args, **kwargs):
    """`train`, for a run that must succeed."""
    result = train(run, *args, **kwargs)
    assert result.returncode == 0, result.stderr[-3000:]
    return run


@contextmanager
def live_run(run, model, data, overrides, config="flan_t5_small"):
    """The process of a long run that has finished its first epoch."""
    arguments = train_arguments(run, model, {**overrides, "trainer.num_epochs": 200}, config)
    with start_allennlp(*arguments, env={"TRAIN": data, "DEV": data}) as process:
        try:
            while not (run / "best.th").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def names_in(run, pattern):
    return sorted(file.name for file in run.glob(pattern))


def contents(run, *patterns):
    return {file.name: file.read_bytes() for pattern in patterns for file in run.glob(pattern)}


def assert_same_weights(file, other, tolerance=0.0):
    torch.testing.assert_close(load_tensors(file), load_tensors(other), rtol=0, atol=tolerance)
