import signal
import time
import traceback

import pytest
import torch
from allennlp.common.checks import ConfigurationError
from allennlp.common.util import SigTermReceived
from allennlp.data.data_loaders import WorkerError
from torch.multiprocessing.spawn import ProcessRaisedException

from allennlp_t5heads import T5HeadsModel
from allennlp_t5heads.commands.error_exit import describe_mistake, main
from allennlp_t5heads.errors import InputError


@pytest.mark.parametrize(
    "text, overrides, cause",
    [
        ("{train_data_path: std.extVar('NOT_SET')}", "", "undefined external variable: NOT_SET"),
        ("{model: ", "", "unexpected end of file"),
        ("{model: {}}", '{"modle.type": "t5"}', "modle.type"),
        ("{dataset_reader: {type: 't5head'}}", "", "t5head not in acceptable choices"),
    ],
)
def test_a_wrong_config_ends_in_a_message(run_allennlp, tmp_path, text, overrides, cause):
    config = tmp_path / "config.jsonnet"
    config.write_text(text)
    result = run_allennlp("train", config, "-s", tmp_path / "run", "-o", overrides)
    assert result.returncode == 1
    assert cause in result.stderr.partition("allennlp train: error: ")[2]


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_a_missing_or_broken_archive_ends_in_a_message(run_allennlp, tmp_path, command):
    archive = tmp_path / "model.tar.gz"
    last_line = run_allennlp(command, archive, "data").stderr.splitlines()[-1]
    assert last_line.startswith(f"allennlp {command}: error: ") and str(archive) in last_line
    archive.write_text("plain text")
    assert "is not a model archive" in run_allennlp(command, archive, "data").stderr


def test_transformers_name_for_an_option_is_answered_with_ours(run_allennlp, tiny_archive):
    result = run_allennlp("predict", tiny_archive, "-", "-o", '{"model.beam_search.num_beams": 2}')
    assert result.returncode == 1 and "Did you mean beam_size?" in result.stderr.splitlines()[-1]


def test_the_traceback_stays_in_the_log_and_comes_back_on_request(run_allennlp, tmp_path):
    config = tmp_path / "config.json"
    config.write_text("{}")
    assert "Traceback" not in run_allennlp("train", config, "-s", tmp_path / "run").stderr
    assert "Traceback" in (tmp_path / "run" / "out.log").read_text()
    with pytest.raises(ConfigurationError):
        run_allennlp("train", config, "-s", tmp_path / "again", env={"ALLENNLP_DEBUG": 1})


def from_other_processes(error, context=None):
    """The error as it arrives from a data loader's worker, and from a distributed one."""
    try:
        raise error from context
    except Exception:
        text = traceback.format_exc()
    return WorkerError(repr(error), text), ProcessRaisedException(text, 0, 1)


def test_a_mistake_is_recognised_across_processes():
    for error in from_other_processes(InputError("a.tsv, line 3: no target."), KeyError()):
        assert describe_mistake(error) == "a.tsv, line 3: no target."


def test_a_fault_of_the_program_keeps_its_traceback():
    for error in (KeyError("x"), EOFError(), *from_other_processes(KeyError(), InputError("old"))):
        assert describe_mistake(error) is None


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 50), lambda: bytearray(1 << 50)])
def test_running_out_of_memory_ends_in_a_message(
    run_allennlp, tiny_archive, pairs_file, monkeypatch, allocate
):
    monkeypatch.setattr(T5HeadsModel, "forward", lambda *args, **kwargs: allocate())
    result = run_allennlp("evaluate", tiny_archive, pairs_file)
    assert result.stderr.splitlines()[-1].startswith("allennlp evaluate: error: out of memory")


@pytest.mark.parametrize("depth", [900, 5000])
def test_json_nested_too_deeply_ends_in_a_message(run_allennlp, tiny_archive, tmp_path, depth):
    inputs = tmp_path / "in.jsonl"
    inputs.write_text('{"source": ' + "[" * depth + "]" * depth + "}\n")
    result = run_allennlp("predict", tiny_archive, inputs)
    assert result.returncode == 1 and "in.jsonl, line 1" in result.stderr.splitlines()[-1]


def test_a_package_that_is_not_there_ends_in_a_message(run_allennlp):
    result = run_allennlp("predict", "model", "data", "--include-package", "not_there.models")
    assert "--include-package not_there.models is neither" in result.stderr


@pytest.mark.parametrize("first", [signal.SIGHUP, signal.SIGTERM])
def test_a_signals_echo_is_ignored_and_a_later_one_is_not(monkeypatch, first):
    def command(prog):
        for second in (0, 0.02, 60):
            monkeypatch.setattr(time, "monotonic", lambda second=second: second)
            try:
                signal.raise_signal(signal.SIGHUP if second else first)
            except SigTermReceived:  # Python drops one that is raised in a finaliser.
                stops.append(second)

    stops = []
    main(command)
    assert stops == [0, 60]
