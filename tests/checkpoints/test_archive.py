"""Archives and run folders: self-contained, versioned, safe to unpack, and good to go on from."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from allennlp.models import load_archive

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import (
    archive_run,
    location,
    open_model,
    read_checkpoint,
    write_archive,
)
from allennlp_t5heads.checkpoints.archive import unpack_weights, unpacked
from allennlp_t5heads.checkpoints.bundle import MANIFEST
from allennlp_t5heads.checkpoints.stored import StoredTensor
from allennlp_t5heads.checkpoints.weight_files import STILL_PACKED
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.predictor import T5HeadsPredictor
from support.checkpoint_edits import copy_checkpoint, random_checkpoint

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


def assert_same_weights(module, other):
    expected = other.state_dict()
    assert module.state_dict().keys() == expected.keys()
    assert all(torch.equal(weight, expected[name]) for name, weight in module.state_dict().items())


def repacked(archive, target, edit):
    """A copy of an archive, after `edit` has changed its unpacked files."""
    with unpacked(archive) as folder, tarfile.open(target, "w:gz") as copy:
        unpack_weights(folder / "weights.th")
        edit(folder)
        copy.add(folder, arcname=".")
    return target


@pytest.fixture(scope="module")
def orphan(tiny_checkpoint, tiny_config, run_allennlp, tmp_path_factory):
    """A run folder whose base checkpoint is gone, and what training it printed."""
    folder = tmp_path_factory.mktemp("orphan")
    base = copy_checkpoint(tiny_checkpoint, folder / "base")
    result = run_allennlp("train", tiny_config(folder, model_name=base), "-s", folder / "run")
    shutil.rmtree(base)
    return folder / "run", result.stdout + result.stderr


def test_an_archive_needs_no_base_and_its_weights_are_read_once_where_they_are(orphan, monkeypatch):
    run, _ = orphan
    saved, reads, read = torch.load(run / "best.th"), [], StoredTensor.read

    def counted(entry, *args, **keys):
        (unpacked_file,) = STILL_PACKED
        assert unpacked_file.stat().st_size == 0
        reads.append(None if keys.get("rows") else entry.numel())
        return read(entry, *args, **keys)

    monkeypatch.setattr(StoredTensor, "read", counted)
    monkeypatch.setattr(location, "locate_on_hub", pytest.fail)
    model = load_archive(run / "model.tar.gz").model
    assert sum(filter(None, reads)) == sum(weight.numel() for weight in model.parameters())
    assert all(torch.equal(weight, saved[name]) for name, weight in model.state_dict().items())


def test_the_bundle_causes_no_warning(orphan):
    run, output = orphan
    assert "is not empty" not in output + (run / "out.log").read_text()


def test_recovery_needs_no_base(orphan, run_allennlp, tmp_path):
    run = shutil.copytree(orphan[0], tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["trainer"]["num_epochs"] = 2
    (run / "config.json").write_text(json.dumps(config))
    result = run_allennlp("train", run / "config.json", "-s", run, "--recover")
    assert json.loads((run / "metrics.json").read_text())["epoch"] == 1
    assert "is not empty" not in result.stdout + result.stderr


def test_recovery_before_the_first_checkpoint_starts_from_the_base(tiny_checkpoint, tmp_path):
    first, _ = assemble(tiny_checkpoint, serialization_dir=tmp_path)
    for kind in ("model", "training"):
        (tmp_path / f"{kind}_state_e0_b2.th").write_bytes(b"cut off")
    assert_same_weights(assemble(tiny_checkpoint, serialization_dir=tmp_path)[0], first)


@pytest.mark.parametrize("name", ["model.tar.gz", "."])
def test_training_goes_on_from_an_archive_or_a_run(
    orphan, tiny_config, run_allennlp, tmp_path, name
):
    earlier = orphan[0] / name
    config = tiny_config(tmp_path, model_name=earlier, module={"dropout": 0.25}, metrics=[])
    run_allennlp("train", config, "-s", tmp_path / "run", "-o", '{"trainer.optimizer.lr": 0}')
    later, _ = assemble(tmp_path / "run" / "model.tar.gz")
    assert later.geometry.dropout == 0.25
    assert_same_weights(later, load_archive(earlier).model.t5)


def test_format_1_still_opens():
    expected = json.loads((FORMAT_1 / "expected.json").read_text(encoding="utf-8"))
    predictor = T5HeadsPredictor.load(str(FORMAT_1 / "model.tar.gz"))
    sources, texts = expected["sources"], expected["predictions"]
    assert predictor.generate(sources, beam_size=1, max_steps=40) == texts
    assert predictor.score(sources, texts) == pytest.approx(expected["scores"], abs=1e-3)


def test_a_run_folder_of_format_1_opens_averages_and_recovers(run_allennlp, tmp_path, monkeypatch):
    expected = json.loads((FORMAT_1 / "expected.json").read_text(encoding="utf-8"))
    pairs = expected["sources"], expected["predictions"]
    with tarfile.open(FORMAT_1 / "run.tar.gz") as packed:
        packed.extractall(tmp_path)
    run = tmp_path / "run"
    monkeypatch.chdir(run)  # where its training data is
    run_allennlp("t5heads", "average", run, tmp_path / "mean.tar.gz", "--last", 1)
    for name in (run, tmp_path / "mean.tar.gz"):
        predictor = T5HeadsPredictor.load(name)
        assert predictor.reader.task.source_prefix == "de: "
        assert predictor.score(*pairs) == pytest.approx(expected["run_scores"], abs=1e-4)
    config = json.loads((run / "config.json").read_text())
    config["trainer"]["num_epochs"] = 3
    (run / "config.json").write_text(json.dumps(config))
    run_allennlp("train", run / "config.json", "-s", run, "--recover")
    later = T5HeadsPredictor.load(run / "model.tar.gz").score(*pairs)
    assert sum(later) > sum(expected["run_scores"])


def test_a_replaced_archive_is_read_anew_and_nothing_stays_unpacked(
    tiny_checkpoint, tmp_path, monkeypatch
):
    temporary, archive = tmp_path / "temporary", tmp_path / "model.tar.gz"
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    versions = [random_checkpoint(tiny_checkpoint) for _ in range(2)]
    predictors = []
    for checkpoint in versions:
        write_archive(checkpoint, archive, force=True)
        predictors.append(T5HeadsPredictor.load(archive))
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        T5HeadsPredictor.load(archive)
    assert list(temporary.glob("t5heads*")) == []
    for predictor, checkpoint in zip(predictors, versions):
        assert_same_weights(predictor.model.t5, checkpoint.build())


def test_an_archive_keeps_included_files_and_other_weights(tiny_archive, tmp_path):
    run = shutil.copytree(tiny_archive.parent, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps({**config, "include_in_archive": ["notes*"]}))
    (run / "notes").mkdir()
    (run / "notes" / "a.txt").write_text("kept")
    (run / "vocabulary" / "tags.txt").write_text("noun\n")
    state = {**torch.load(run / "best.th"), "tagger.weight": torch.ones(2)}
    torch.save(state, run / "best.th")
    with unpacked(archive_run(run)) as folder:
        assert (folder / "notes" / "a.txt").read_text() == "kept"
        assert (folder / "vocabulary" / "tags.txt").read_text() == "noun\n"
        unpack_weights(folder / "weights.th")
        torch.testing.assert_close(torch.load(folder / "weights.th"), dict(state), rtol=0, atol=0)


def test_heads_that_differ_by_layer_from_a_config(tiny_config, run_allennlp, tmp_path):
    kept = {"encoder": [[2], [0, 1, 2]], "cross": [[0, 2], [1]]}
    config = tiny_config(tmp_path, load_weights=False, module={"kept_heads": kept}, metrics=[])
    run_allennlp("train", config, "-s", tmp_path / "run")
    archive = tmp_path / "run" / "model.tar.gz"
    module = open_model(archive).model.t5
    assert module.encoder.blocks[0].self_attention.query.weight.shape == (8, 32)
    with unpacked(archive) as folder:
        assert json.loads((folder / MANIFEST).read_text())["format_version"] == 3
    report = " ".join(run_allennlp("t5heads", "inspect", archive).stdout.split())
    assert "encoder 0 keeps heads 2 encoder 1" in report and "cross 0 keeps heads 0, 2" in report


def test_the_module_block_follows_a_changed_geometry(tiny_checkpoint, tmp_path):
    checkpoint = random_checkpoint(tiny_checkpoint, attention_head_size=4)
    checkpoint.config["model"]["module"] = {"attention_head_size": 8}
    write_archive(checkpoint, tmp_path / "model.tar.gz")
    assert open_model(tmp_path / "model.tar.gz").model.t5.geometry.attention_head_size == 4


def spoil_a_weight(folder):
    state = torch.load(folder / "weights.th")
    state["t5.lm_head.weight"][3, 3] = float("nan")
    torch.save(state, folder / "weights.th")


def set_newer_format(folder):
    (folder / MANIFEST).write_text(json.dumps({"format_version": 4, "layout": "unknown"}))


@pytest.mark.parametrize("load", [assemble, open_model])
@pytest.mark.parametrize(
    "edit, message",
    [
        (set_newer_format, "archive format 4.*up to 3. Upgrade"),
        (spoil_a_weight, "model.tar.gz: lm_head.weight holds NaN"),
        (lambda folder: (folder / MANIFEST).write_text("{}"), "damaged"),
        (lambda folder: (folder / MANIFEST).unlink(), "t5heads.json is missing"),
        (lambda folder: shutil.rmtree((folder / MANIFEST).parent), ".t5heads is missing"),
        (lambda folder: (folder / "weights.th").write_bytes(b"PK\3\4"), "cut short"),
        (lambda folder: (folder / "weights.th").unlink(), "no weights|does not exist"),
    ],
)
def test_a_broken_archive_is_named(tiny_archive, tmp_path, edit, message, load):
    with pytest.raises(InputError, match=message):
        load(repacked(tiny_archive, tmp_path / "model.tar.gz", edit))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-8] + bytes(4) + content[-4:],
        lambda content: b"plain text",
        lambda content: b"",
    ],
    ids=["half", "checksum", "text", "empty"],
)
def test_a_damaged_archive_is_named(tiny_archive, tmp_path, damage):
    (tmp_path / "model.tar.gz").write_bytes(damage(tiny_archive.read_bytes()))
    with pytest.raises(InputError, match="model.tar.gz is not a model archive.*damaged"):
        read_checkpoint(tmp_path / "model.tar.gz")


def test_an_archive_of_another_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model": {"type": "crf_tagger"}}))
    with pytest.raises(InputError, match="'crf_tagger', not a T5"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", ["parent", "absolute", "symbolic link", "hard link"])
def test_nothing_is_unpacked_outside_the_folder(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    outside = tmp_path / "outside"
    member = tarfile.TarInfo({"parent": "../outside", "absolute": str(outside)}.get(kind, "link"))
    if "link" in kind:
        member.type = tarfile.SYMTYPE if kind == "symbolic link" else tarfile.LNKTYPE
        member.linkname = str(outside)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(InputError, match="unsafe"):
        read_checkpoint(tmp_path / "model.tar.gz")
    assert not outside.exists()
