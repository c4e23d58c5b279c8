"""How much of a model's stored weights each verb holds at once."""

import weakref

import pytest
import torch

from allennlp_t5heads import read_checkpoint
from allennlp_t5heads.checkpoints.stored import StoredTensor
from allennlp_t5heads.training.averaging import average_checkpoints

SURGERY = ["MODEL", "new.tar.gz", "--data", "PAIRS"]


@pytest.fixture
def most_held(monkeypatch):
    """The most values that were alive at once, of those read from a file."""
    counts, read = {"now": 0, "most": 0}, StoredTensor.read

    def add(count):
        counts["now"] += count
        counts["most"] = max(counts["most"], counts["now"])

    def counting(self, *arguments, **keys):
        tensor = read(self, *arguments, **keys)
        # The array lives as long as any view, parameter or detached tensor of these values.
        array = tensor.numpy()
        add(array.size)
        weakref.finalize(array, add, -array.size)
        return torch.from_numpy(array)

    monkeypatch.setattr(StoredTensor, "read", counting)
    return counts


@pytest.mark.parametrize(
    "arguments, most",
    [
        (["export", "MODEL", "new"], 0.75),
        (["add-tokens", "MODEL", "new", "--tokens", "<sep>"], 0.75),
        (["trim", "MODEL", "new", "--data", "PAIRS", "--max-pairs", 1], 1),
        (["rank", "MODEL", "PAIRS"], 1),
        (["prune", *SURGERY, "--fraction", 0.2], 1),
        (["resize", *SURGERY, "--value-size", 4, "--decoder-layers", 1], 1),
        (["resize", *SURGERY, "--feedforward-size", 20], 1),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_verb_holds_one_copy_at_most(
    arguments, most, tiny_archive, pairs_file, run_allennlp, most_held, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    paths = {"MODEL": tiny_archive, "PAIRS": pairs_file}
    result = run_allennlp("t5heads", *(paths.get(word, word) for word in arguments))
    assert result.returncode == 0, result.stderr
    assert 0 < most_held["most"] <= most * read_checkpoint(tiny_archive, lazy=True).num_parameters


def test_an_average_is_taken_a_tensor_at_a_time(tiny_archive, most_held):
    files = [tiny_archive.parent / "best.th", *tiny_archive.parent.glob("model_state_*.th")]
    mean = average_checkpoints(tiny_archive.parent, files)
    assert len(files) > 1 and most_held["most"] == 0
    largest = max(tensor.numel() for tensor in mean.weights.values())
    assert 0 < most_held["most"] <= len(files) * largest
