import json

import huggingface_hub
import pytest
import torch
import transformers
from allennlp.common import Params
from allennlp.common.util import import_module_and_submodules
from allennlp.training.learning_rate_schedulers import LearningRateScheduler
from allennlp.training.optimizers import Optimizer


def optimizer_for(weight, **keys):
    return Optimizer.from_params(Params(keys), model_parameters=[("weight", weight)])


# With g = 2 twice and both betas 0.75: m = 0.5, 0.875 and v = 1, 1.75. Each step is
# w <- (w - 0.1 c m / (sqrt(v) + 1)) * 0.95, where bias correction makes c = 2, 0.4375 ** -0.5.
@pytest.mark.parametrize("correct_bias, expected", [(False, 0.844152), (True, 0.803272)])
def test_huggingface_adamw_takes_the_steps_that_it_always_took(correct_bias, expected):
    weight = torch.nn.Parameter(torch.ones(1))
    keys = dict(lr=0.1, betas=[0.75, 0.75], eps=1.0, weight_decay=0.5, correct_bias=correct_bias)
    optimizer = optimizer_for(weight, type="huggingface_adamw", **keys)
    for _ in range(2):
        weight.grad = torch.full((1,), 2.0)
        optimizer.step()
    assert weight.item() == pytest.approx(expected, abs=2e-6)
    assert set(optimizer.state[weight]) == {"step", "exp_avg", "exp_avg_sq"}


def test_a_huggingface_adamw_config_trains(run_allennlp, tiny_config, tmp_path):
    overrides = {
        "trainer.optimizer": {"type": "huggingface_adamw", "lr": 0.01, "correct_bias": False},
        "trainer.num_epochs": 2,
        "validation_data_path": None,
    }
    run = tmp_path / "run"
    run_allennlp("train", tiny_config(tmp_path), "-s", run, "-o", json.dumps(overrides))
    first, second = (json.loads((run / f"metrics_epoch_{n}.json").read_text()) for n in (0, 1))
    assert second["training_loss"] < first["training_loss"]


def test_including_a_package_runs_no_other_file_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("training", "checking", "checklist"):
        (tmp_path / f"{name}.py").write_text("open('mark', 'w').close()")
    import_module_and_submodules("allennlp_t5heads")
    assert not (tmp_path / "mark").exists()


def test_reduce_on_plateau_lowers_the_rate():
    optimizer = optimizer_for(torch.nn.Parameter(torch.ones(1)), type="sgd", lr=1.0)
    keys = {"type": "reduce_on_plateau", "patience": 0, "factor": 0.5}
    scheduler = LearningRateScheduler.from_params(Params(keys), optimizer=optimizer)
    scheduler.step(1.0)
    scheduler.step(2.0)
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.skipif(transformers.__version__ < "5", reason="the classic stack has these names")
class TestOnTheCurrentStack:
    def test_other_code_sees_no_borrowed_name(self):
        assert not hasattr(transformers, "AdamW")
        assert not hasattr(huggingface_hub, "HfFolder")

    def test_push_to_hf_says_what_to_use_instead(self, run_allennlp, tmp_path):
        result = run_allennlp("push-to-hf", "-n", "name", "-s", tmp_path)
        assert result.returncode == 1
        assert "hf upload" in result.stderr.splitlines()[-1]
