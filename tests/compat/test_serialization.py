import argparse
import pickle
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from allennlp_t5heads.compat.serialization import is_as_in_file, load_tensors, release_file_pages

pytestmark = pytest.mark.classic


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_and_plain_containers_load(tmp_path, zipped, mmap):
    weight = torch.nn.Parameter(torch.arange(4.0).bfloat16())
    content = {"weight": weight, "state": torch.nn.Linear(2, 2).state_dict(), "steps": [1, 2.5]}
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    loaded = load_tensors(tmp_path / "file", mmap=mmap)
    assert torch.equal(loaded["weight"], weight)
    assert torch.equal(loaded["state"]["bias"], content["state"]["bias"])
    assert loaded["steps"] == [1, 2.5]


@pytest.mark.parametrize("zipped", [True, False])
def test_other_objects_are_not_built(tmp_path, zipped):
    content = {"args": argparse.Namespace(rate=1)}
    torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError):
        load_tensors(tmp_path / "file")


def resident_kilobytes(file):
    mappings = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(rf"{re.escape(str(file))}\n(?:.*\n)*?Rss: *(\d+)", mappings)))


@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux's page map")
def test_releasing_pages_frees_memory_and_changes_no_value(tmp_path):
    file, values = tmp_path / "a.safetensors", torch.arange(2.0**20)
    save_file({"mapped": values}, str(file))
    mapped = load_file(str(file))["mapped"]
    assert torch.equal(mapped, values) and resident_kilobytes(file) > 4000
    release_file_pages(mapped)
    assert resident_kilobytes(file) < 100 and torch.equal(mapped, values)
    assert is_as_in_file(mapped) and not is_as_in_file(values.clone().share_memory_())
    mapped[5000] = values[5000] = -1
    assert not is_as_in_file(mapped)
    for tensor in (mapped, values.clone()):
        release_file_pages(tensor)
        assert torch.equal(tensor, values)
