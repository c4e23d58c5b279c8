"""One run at a time in a folder."""

import os
import signal
from contextlib import suppress

from support.commands import start_python
from support.runs import contents, live_run, metrics_of, names_in

SETTINGS = {"model.metrics": [], "trainer.callbacks": []}
HOLD_AND_FORK = """
import multiprocessing, sys, time
from allennlp_t5heads.training.run_folder import RunFolder

def work():
    print(multiprocessing.current_process().pid, flush=True)
    time.sleep(60)

with RunFolder(sys.argv[1]).locked():
    multiprocessing.get_context("fork").Process(target=work).start()
    time.sleep(60)
"""


def test_a_live_run_is_left_alone_and_a_killed_one_recovers(
    tmp_path, tiny_checkpoint, pairs_file, run_allennlp
):
    run, link = tmp_path / "run", tmp_path / "link"
    link.symlink_to(run)
    with live_run(run, tiny_checkpoint, pairs_file, SETTINGS) as process:
        process.send_signal(signal.SIGSTOP)
        for command in ("train", "train --recover", "train --force", "find-lr --force"):
            result = run_allennlp(*command.split(), run / "config.json", "-s", link)
            assert result.returncode == 1 and "still going" in result.stderr.splitlines()[-1]
        result = run_allennlp("train", run / "config.json", "-s", tmp_path, "--force")
        assert "still going" in result.stderr and names_in(run, "model_state*")

    epochs = len(names_in(run, "metrics_epoch*")) + 1
    flags = ["-s", run, "--recover", "-o", f'{{"trainer.num_epochs": {epochs}}}']
    assert run_allennlp("train", run / "config.json", *flags).returncode == 0
    assert metrics_of(run)["epoch"] == epochs - 1 and names_in(run, ".*") == []


def test_a_loaders_worker_that_outlives_its_run_holds_no_lock(tmp_path, tiny_config, run_allennlp):
    with start_python("-c", HOLD_AND_FORK, tmp_path / "run") as process:
        worker = int(process.stdout.readline())
        process.kill()
    try:
        assert run_allennlp("train", tiny_config(tmp_path), "-s", tmp_path / "run").returncode == 0
    finally:
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)


def test_a_folder_that_is_not_empty_needs_force(tmp_path, tiny_config, run_allennlp):
    run = tmp_path / "run"
    (run / "old").mkdir(parents=True)
    (run / "old/notes.txt").write_text("mine")
    (run / "link").symlink_to(tmp_path)
    command = ["train", tiny_config(tmp_path), "-s", run]
    assert "not empty" in run_allennlp(*command).stderr
    assert "nothing to recover" in run_allennlp(*command, "--recover").stderr
    assert "only one" in run_allennlp(*command, "--recover", "--force").stderr
    assert names_in(run, "*") == ["link", "old"] and contents(run, "old/*")

    assert run_allennlp(*command, "--force").returncode == 0
    assert not {"link", "old"} & set(names_in(run, "*")) and command[1].exists()
