"""Reading and writing a tensor at a time, against torch, safetensors and gzip."""

import gzip
import random
import weakref
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from allennlp_t5heads.checkpoints import read_checkpoint, stored, write_archive
from allennlp_t5heads.checkpoints.torch_files import write_torch_file
from allennlp_t5heads.checkpoints.weight_files import read_weight_file, write_safetensors
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.lazy import LazyTensor, LazyWeights

SAVERS = {
    "zipped.th": torch.save,
    "unzipped.th": lambda state, path: torch.save(
        state, path, _use_new_zipfile_serialization=False
    ),
    "a.safetensors": lambda state, path: save_file(
        {name: each.detach().clone().contiguous() for name, each in state.items()}, str(path)
    ),
}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(stored, "_CHUNK", 16)
    matrix = torch.arange(77.0).view(11, 7)
    return {
        "whole": matrix,
        "again": matrix,
        "some rows": matrix[3:8],
        "transposed": matrix.t(),
        "some columns": matrix[:, 2:5],
        "narrow": matrix.bfloat16(),
        "half": torch.nn.Parameter(matrix.half()),
        "bytes": torch.arange(-2, 3, dtype=torch.int8),
        "flags": matrix > 9,
        "count": torch.tensor(5),
        "none": torch.zeros(0, 3),
    }


@pytest.mark.parametrize("filename", SAVERS)
def test_a_file_reads_as_its_library_wrote_it(tensors, tmp_path, filename):
    SAVERS[filename](tensors, tmp_path / filename)
    entries = read_weight_file(tmp_path / filename)
    assert_equal(dict(LazyWeights(entries)), tensors)
    for name in ("whole", "some rows", "transposed", "narrow"):
        for rows in (slice(2, 4), slice(4, 99), slice(99, 99)):
            assert_equal(entries[name].read(torch.float64, rows=rows), tensors[name][rows].double())


def test_plain_values_beside_the_tensors_are_passed_over(tmp_path):
    weight = torch.ones(2)
    weight.note = "set by a trainer"
    beside = [torch.device("cpu"), torch.float16, {1}, b"\xff", torch.Size([2])]
    torch.save({"model": {"weight": weight}, "beside": beside}, tmp_path / "last.ckpt")
    assert list(read_weight_file(tmp_path / "last.ckpt")) == ["model.weight"]


def test_what_we_write_opens_in_the_libraries(tensors, tmp_path):
    write_torch_file(tmp_path / "a.th", tensors)
    loaded = load_tensors(tmp_path / "a.th")
    assert_equal(loaded, tensors)
    assert loaded["again"].data_ptr() == loaded["whole"].data_ptr()
    assert zipfile.ZipFile(tmp_path / "a.th").testzip() is None
    assert (tmp_path / "a.th").read_bytes().index(tensors["whole"].numpy().tobytes()) % 64 == 0
    del tensors["none"]  # which an early safetensors cannot read
    write_safetensors(tmp_path / "a.safetensors", tensors)
    assert_equal(load_file(str(tmp_path / "a.safetensors")), tensors)


@pytest.mark.parametrize("write", [write_torch_file, write_safetensors])
def test_a_writer_holds_one_tensor_at_a_time(write, tmp_path):
    made = []

    def make():
        assert not any(earlier() is not None for earlier in made)
        values = torch.ones(3).numpy()
        made.append(weakref.ref(values))
        return torch.from_numpy(values)

    write(tmp_path / "file", {name: LazyTensor([3], torch.float32, make) for name in "abc"})
    assert len(made) == 3


@pytest.mark.parametrize("level", [0, 6])
def test_a_gzip_file_is_read_in_any_order(level, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_MARK_SPACING", 1000)
    draw = random.Random(level)
    content = bytes(draw.choices(b"abc", k=9000)) + bytes(9000)
    streams = [gzip.compress(part, level) for part in (content[:4000], content[4000:])]
    (tmp_path / "a.gz").write_bytes(bytes(3).join([*streams, b""]))
    inflated = stored.Inflated(stored.Window.on(tmp_path / "a.gz"))
    for _ in range(200):
        start, count = draw.randrange(19_000), draw.randrange(3000)
        assert inflated.read_at(start, count) == content[start : start + count]
    assert len(inflated._marks) == 19


def test_lazy_weights_outlast_their_archive_but_not_a_change_to_it(tiny_checkpoint, tmp_path):
    held, archive = read_checkpoint(tiny_checkpoint), tmp_path / "model.tar.gz"
    write_archive(held, archive)
    lazy = read_checkpoint(archive, lazy=True)
    archive.rename(tmp_path / "moved")
    assert_equal(dict(lazy.weights), held.weights)
    (tmp_path / "moved").write_bytes(b"")
    assert lazy.num_parameters == held.num_parameters
    with pytest.raises(InputError, match="model.tar.gz changed while it was read"):
        lazy.build()


def test_a_module_on_meta_says_what_is_to_be_read(make_checkpoint):
    checkpoint = read_checkpoint(make_checkpoint("t5"), lazy=True)
    module = checkpoint.build(precision="bfloat16", device="meta")
    assert all(weight.is_meta for weight in module.parameters())
    assert module.lm_head.weight is module.token_embeddings.weight
    expected = dict(checkpoint.build(precision="bfloat16").named_parameters())
    assert_equal(dict(LazyWeights(module.unread)), expected)
