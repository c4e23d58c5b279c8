"""A card that torch counts but cannot use, and the setting that training borrows."""

import json

import pytest
import torch

import allennlp_t5heads
from allennlp_t5heads.compat.devices import chosen_device, require_device, tensor_float_32
from allennlp_t5heads.errors import InputError
from support.runs import train
from support.texts import PAIRS

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def cards(monkeypatch):
    """For each card, the error of its first operation, or None if it works."""
    errors, ones = [NO_KERNEL + "\nSome advice on debugging."], torch.ones

    def failing(*args, device=None, **keys):
        if device is not None and torch.device(device).type != "cpu" and errors[device.index]:
            raise RuntimeError(errors[device.index])
        return ones(*args, **keys)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
    monkeypatch.setattr(torch, "ones", failing)
    return errors


def test_training_goes_on_without_it_and_names_the_install(
    cards, tiny_config, run_allennlp, tmp_path
):
    overrides = json.dumps({"trainer.cuda_device": None, "dataset_reader.max_instances": 2})
    result = run_allennlp("train", tiny_config(tmp_path), "-s", tmp_path / "run", "-o", overrides)
    assert result.returncode == 0 and "in float32 on cpu" in result.stdout
    log = (tmp_path / "run" / "out.log").read_text(encoding="utf-8")
    assert f"cannot use GPU 0 ({NO_KERNEL})" in log
    assert ("cu116" if torch.__version__ < "2" else "cu126") in log


def test_a_run_refuses_a_named_card_before_it_reads(cards, tiny_checkpoint, pairs_file, tmp_path):
    result = train(tmp_path / "run", tiny_checkpoint, pairs_file, {"trainer.cuda_device": 0})
    assert "cannot use GPU 0" in result.stderr
    assert "pairs read" not in result.stdout + result.stderr


def test_the_notebook_predicts_where_it_trained(cards, tiny_checkpoint, tmp_path):
    cards[0] = "The NVIDIA driver on your system is too old"
    keys = {"epochs": 1, "metrics": [], "target_max_tokens": 4}
    keys["overrides"] = {"trainer.callbacks": []}
    predictor = allennlp_t5heads.train(tiny_checkpoint, PAIRS[:2], PAIRS[:2], tmp_path, **keys)
    assert predictor.model.t5.device.type == "cpu"


def test_the_default_is_the_first_card_that_works(cards):
    cards[:] = "CUDA error: out of memory", None, None
    assert [chosen_device(number) for number in (None, -1, 2)] == [1, -1, 2]
    with pytest.raises(InputError, match="GPU 0 has no free memory"):
        require_device(0)


@pytest.mark.parametrize(
    "command",
    [
        "t5heads generate {model} {pairs}",
        "t5heads compare {model} {model} {pairs}",
        "t5heads rank {model} {pairs}",
        "t5heads trim {model} {output} --data {pairs}",
        "t5heads shrink {model} {output} --data {pairs} --minutes 1 --speedup 2",
        "evaluate {model} {pairs}",
    ],
)
def test_a_named_card_is_refused(
    cards, command, tiny_checkpoint, pairs_file, run_allennlp, tmp_path
):
    paths = {"model": tiny_checkpoint, "pairs": pairs_file, "output": tmp_path / "new.tar.gz"}
    result = run_allennlp(*command.format(**paths).split(), "--cuda-device", 0)
    assert result.returncode == 1 and "cannot use GPU 0" in result.stderr


def test_tf32_is_given_back_after_an_error_too():
    matmul = torch.backends.cuda.matmul
    with tensor_float_32(torch.device("cpu")):
        assert not matmul.allow_tf32
    for _ in range(2):  # The first must not look like the program's own choice.
        with pytest.raises(KeyboardInterrupt), tensor_float_32(torch.device("cuda", 0)):
            assert matmul.allow_tf32
            raise KeyboardInterrupt
        assert not matmul.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
