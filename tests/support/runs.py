"""Training runs from the shipped configs, and what they leave in their folders."""

import json
import re
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from allennlp_t5heads.compat.serialization import load_tensors
from support.commands import allennlp_command, run_allennlp, start_allennlp
from support.texts import PAIRS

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


def in_processes(run, model, data, overrides, *flags, config="distributed"):
    """`trained`, in a process that may start others. It returns what that one printed."""
    arguments = train_arguments(run, model, overrides, config)
    result = allennlp_command(*arguments, *flags, env={"TRAIN": data, "DEV": data})
    assert result.returncode == 0, result.stderr[-5000:]
    # Neither torch's warnings nor AllenNLP's needless ones.
    assert not re.search(r"\wWarning|local_rank|is not empty", result.stderr)
    return result.stdout


def alone(run, model, data, overrides):
    """The run of `in_processes`, in this process."""
    return trained(run, model, data, {**overrides, "distributed": None}, config="distributed")


def uneven_pairs(folder, rows):
    """A file whose targets differ much in length, so that processes get unequal counts."""
    lines = [f"{en}\t{de * (1 + row % 3)}\n" for row, (en, de) in enumerate(PAIRS[:rows])]
    (folder / "pairs.tsv").write_text("".join(lines), encoding="utf-8")
    return folder / "pairs.tsv"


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
