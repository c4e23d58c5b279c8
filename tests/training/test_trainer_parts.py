"""AllenNLP's own optimisers, schedulers and callbacks, with our models."""

import json
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
from allennlp.training import GradientDescentTrainer, Trainer

from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.training.scheduled_sampling import ExponentialSampling
from support.runs import metrics_of

ADAFACTOR = {"type": "huggingface_adafactor"}


@pytest.fixture
def train(run_allennlp, tiny_config, tmp_path):
    def run(overrides, *flags):
        overrides = json.dumps({"validation_data_path": None, **overrides})
        config = tiny_config(tmp_path)
        return run_allennlp("train", config, "-s", tmp_path / "run", "-o", overrides, *flags)

    return run


@pytest.mark.parametrize("keys", [{}, {"lr": 0.01, "relative_step": False}])
def test_adafactor_trains_all_that_is_not_frozen(train, tmp_path, keys):
    overrides = {
        "trainer.optimizer": {**ADAFACTOR, **keys},
        "trainer.learning_rate_scheduler": {"type": "t5heads_linear"},
        "trainer.no_grad": [r"^t5\.encoder\.blocks"],
        "trainer.num_epochs": 2,
    }
    assert train(overrides).returncode == 0
    first, second = (load_tensors(tmp_path / f"run/model_state_e{n}_b0.th") for n in (1, 2))
    unchanged = {name for name in first if first[name].equal(second[name])}
    assert unchanged == {name for name in first if name.startswith("t5.encoder.blocks")}


def test_the_stock_model_and_checkpointer_recover_with_a_cosine_schedule(train, tmp_path):
    overrides = {
        "model.type": "t5",
        "trainer.learning_rate_scheduler": {"type": "cosine", "t_initial": 3},
        "trainer.num_epochs": 2,
    }
    train(overrides)
    (tmp_path / "run/model_state_e2_b0.th").unlink()
    assert train(overrides, "--recover").returncode == 0
    assert metrics_of(tmp_path / "run")["epoch"] == 1


def test_wandb_gets_the_losses_or_is_asked_for(train, monkeypatch):
    overrides = {"trainer.callbacks": [{"type": "wandb"}]}
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in train(overrides).stderr
    wandb = mock.Mock(
        ["init", "save", "watch", "log", "finish"], __spec__=ModuleSpec("wandb", None)
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    assert train(overrides, "--force").returncode == 0
    assert wandb.log.call_args_list[0].args[0]["train/loss"] > 0


def test_under_allennlps_own_trainer_the_model_counts_its_batches(train, monkeypatch):
    monkeypatch.setitem(
        Trainer._registry[Trainer], "plain", (GradientDescentTrainer, "from_partial_objects")
    )
    sampling = {"type": "exponential", "k": 0.5}
    with mock.patch.object(ExponentialSampling, "schedule", return_value=1) as schedule:
        train({"trainer.type": "plain", "model.scheduled_sampling": sampling})
    assert [call.args[0] for call in schedule.call_args_list] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ({"data_loader.batch_size": -4}, "data_loader.batch_size is -4"),
        ({"trainer.num_gradient_accumulation_steps": 0}, "must be at least 1"),
        ({"trainer.optimizer": "sparse_adam"}, "sparse gradients"),
        ({"trainer.optimizer": {**ADAFACTOR, "lr": 0.01}}, '"relative_step": false'),
        ({"trainer.optimizer.lr": -1}, "Invalid learning rate"),
        ({"trainer.callbacks": ["mixed_precision_backward"]}, "bfloat16"),
        ({"trainer.num_epochs": "three"}, "wrong type"),
        ({"trainer.patiense": 2}, "trainer.patiense is not a key"),
        ({"trainer.no_grad": ["^encoder"]}, "'^encoder', but it matches no weight"),
        ({"trainer.no_grad": ["*.weight"]}, "'*.weight', but nothing to repeat"),
        ({"model.regularizer": {"regexes": [["^encoder", "l2"]]}}, "matches no weight"),
        (
            {"trainer.optimizer.parameter_groups": [[["lm_head", "LayerNorm"], {"lr": 0}]]},
            "parameter_groups has the pattern 'LayerNorm', but it matches no weight",
        ),
        ({"include_in_archive": ["/notes.txt"]}, "An absolute path"),
        ({"include_in_archive": ["../notes.txt"]}, "relative to the run folder"),
    ],
)
def test_what_cannot_work_says_why(train, overrides, cause):
    result = train(overrides)
    assert result.returncode == 1 and cause in result.stderr.splitlines()[-1]
