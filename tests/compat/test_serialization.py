import argparse
import pickle

import pytest
import torch

from allennlp_t5heads.compat.serialization import load_tensors


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_and_plain_containers_load(tmp_path, zipped):
    weight = torch.nn.Parameter(torch.arange(4.0).bfloat16())
    content = {"weight": weight, "state": torch.nn.Linear(2, 2).state_dict(), "steps": [1, 2.5]}
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    loaded = load_tensors(tmp_path / "file")
    assert torch.equal(loaded["weight"], weight)
    assert torch.equal(loaded["state"]["bias"], content["state"]["bias"])
    assert loaded["steps"] == [1, 2.5]


@pytest.mark.parametrize("zipped", [True, False])
def test_other_objects_are_not_built(tmp_path, zipped):
    content = {"args": argparse.Namespace(rate=1)}
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError):
        load_tensors(tmp_path / "file")
