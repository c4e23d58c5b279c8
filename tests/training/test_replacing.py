"""`train --force` keeps the old run until the new one has a model."""

import json
import resource
import shutil
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pytest

from allennlp_t5heads import T5HeadsModel, read_checkpoint
from allennlp_t5heads.training import replacing


@pytest.fixture
def run(tmp_path, tiny_archive):
    run = shutil.copytree(tiny_archive.parent, tmp_path / "run")
    (run / "notes.txt").write_text("old")
    return run


@pytest.fixture
def train(run, tiny_archive, run_allennlp):
    command = ["train", tiny_archive.with_name("config.json"), "-s", run]
    return lambda keys, flag="--force": run_allennlp(*command, flag, "-o", json.dumps(keys))


def contents(run):
    return {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


def killed_at_its_start(run):
    """As `--force` leaves a folder then."""
    replacing._set_aside(run)
    shutil.copy(run / ".replaced/config.json", run)
    (run / "out.log").write_text("new")


@pytest.mark.parametrize("after_a_kill", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {"train_data_path": "./typo"},
        {"model.model_name": "./typo"},
        {"model.precision": "int8"},
        {"trainer.optimizer.lr": 1e30},
        {"trainer.validation_metric": "+blue"},
    ],
    ids=str,
)
def test_a_mistake_at_any_stage_before_a_save_costs_nothing(run, train, keys, after_a_kill):
    before = contents(run)
    if after_a_kill:
        killed_at_its_start(run)
    result = train(keys)
    assert result.returncode == 1 and "holds the old one again" in result.stderr
    assert contents(run) == before


def test_a_dry_run_replaces_nothing(run, tiny_archive, run_allennlp):
    before, config = contents(run), tiny_archive.with_name("config.json")
    result = run_allennlp("train", config, "-s", run, "--force", "--dry-run")
    assert result.returncode == 0 and "holds the old one again" in result.stderr
    assert contents(run) == before


def test_a_stop_keeps_what_others_wrote_and_does_not_offer_the_old_run(run, train):
    def stop(*arguments, **keys):
        (run / "why.md").write_text("mine")
        raise KeyboardInterrupt

    before = contents(run)
    with mock.patch.object(T5HeadsModel, "forward", stop):
        result = train({})
    assert result.returncode == 130 and "To go on" not in result.stderr
    assert contents(run) == {**before, run / "why.md": b"mine"}


@pytest.mark.parametrize("checkpointer", ["t5heads", "default"])
def test_a_first_save_that_finds_no_room_costs_nothing(run, train, checkpointer):
    before, limits = contents(run), resource.getrlimit(resource.RLIMIT_FSIZE)

    def forward(*arguments, **keys):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[run / "best.th"]) // 2, limits[1]))
        return stock(*arguments, **keys)

    stock = T5HeadsModel.forward
    try:
        with mock.patch.object(T5HeadsModel, "forward", forward):
            result = train({"trainer.checkpointer": {"type": checkpointer}})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.returncode == 1 and "The old run stays in" in result.stderr
    assert sorted(contents(run / ".replaced").values()) == sorted(before.values())


def test_a_stop_within_the_first_epoch_keeps_both_runs(run, train, run_allennlp):
    def forward(*arguments, **keys):
        if next(steps) == 1:
            signal.raise_signal(signal.SIGINT)
        return stock(*arguments, **keys)

    before, stock, steps = contents(run), T5HeadsModel.forward, count()
    keys = {"trainer.run_confidence_checks": False}
    with mock.patch.object(T5HeadsModel, "forward", forward):
        result = train(keys)
    assert "The old run stays in" in result.stderr and "To go on" in result.stderr
    assert sorted(contents(run / ".replaced").values()) == sorted(before.values())
    for verb in (["generate", run, "-"], ["import", run, run.with_suffix(".tar.gz")]):
        assert f"{run}/.replaced" in run_allennlp("t5heads", *verb).stderr

    both = contents(run)
    assert train({"train_data_path": "./typo"}).returncode == 1 and contents(run) == both
    assert train(keys, "--recover").returncode == 0 and not [*run.glob(".*")]


def test_a_file_that_cannot_move_leaves_the_run_as_it_was(run, train, monkeypatch):
    def rename(path, target):
        if path == entries[-1]:
            raise PermissionError(f"{path} is not yours")
        return stock(path, target)

    before, stock, entries = contents(run), Path.rename, list(run.iterdir())
    monkeypatch.setattr(Path, "rename", rename)
    assert "is not yours" in train({}).stderr and contents(run) == before


@pytest.mark.parametrize("flag", ["--force", "--recover"])
def test_nothing_of_the_old_run_outlives_a_new_one(run, train, flag):
    if flag == "--recover":
        killed_at_its_start(run)
    assert train({"include_in_archive": ["**/*.txt"]}, flag).returncode == 0
    assert not [*run.glob(".*"), *run.rglob("notes.txt")]
    assert not any("notes" in name for name in read_checkpoint(run / "model.tar.gz").files)


def test_the_old_run_goes_as_soon_as_an_epoch_is_saved(run, train):
    def forward(*arguments, **keys):
        seen.add((any(run.glob("*.th")), (run / ".replaced").exists()))
        return stock(*arguments, **keys)

    seen, stock = set(), T5HeadsModel.forward
    with mock.patch.object(T5HeadsModel, "forward", forward):
        assert train({"trainer.num_epochs": 2}).returncode == 0
    assert seen == {(False, True), (True, False)}
