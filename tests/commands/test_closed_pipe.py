"""`| head` is no error: a command finishes its files, and stops if it has none to write."""

import json
import os
import subprocess

import pytest

from support.commands import start_allennlp


@pytest.fixture
def unread(tmp_path, tiny_archive, tiny_config, pairs_file):
    """Starts a command whose reader has left. A word in capitals names a file."""
    (tmp_path / "in.jsonl").write_text('{"source": "Hello"}\n' * 3)
    files = {"MODEL": tiny_archive, "CONFIG": tiny_config(tmp_path), "PAIRS": pairs_file}
    files["BOTH"] = f"{pairs_file},{pairs_file}"

    def start(line, *more, **options):
        reading, writing = os.pipe()
        os.close(reading)
        words = [files.get(word, word) for word in line.split()]
        with open(writing, "wb") as stdout:
            return start_allennlp(*words, *more, cwd=tmp_path, stdout=stdout, **options)

    return start


@pytest.mark.parametrize(
    "line, result",
    [
        ("--help", "."),
        ("t5heads inspect MODEL", "."),
        ("t5heads configs configs", "configs/two_languages.jsonnet"),
        ("t5heads generate MODEL in.jsonl", "."),
        ("t5heads score MODEL PAIRS", "."),
        ("t5heads export MODEL folder", "folder/config.json"),
        ("predict MODEL in.jsonl", "."),
        ("predict MODEL in.jsonl --output-file out.jsonl", "out.jsonl"),
        ("evaluate MODEL BOTH --output-file a.json,b.json", "b.json"),
        ("count-instances CONFIG", "."),
        ("train CONFIG -s run", "run/model.tar.gz"),
    ],
)
def test_a_command_ends_well_and_leaves_its_files(unread, tmp_path, line, result):
    with unread(line) as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert "pipe" not in errors.lower() and "Traceback" not in errors
    assert (tmp_path / result).exists()


@pytest.mark.parametrize("overrides", [{}, {"distributed": {"cuda_devices": [-1, -1]}}])
def test_training_outlasts_the_reader_of_both_streams(unread, tmp_path, overrides):
    line, options = "train CONFIG -s run -o", {"stderr": subprocess.STDOUT}
    with unread(line, json.dumps(overrides), **options) as process:
        assert process.wait() == 0
    assert (tmp_path / "run/model.tar.gz").exists()


@pytest.mark.parametrize("line", ["t5heads generate MODEL -", "predict MODEL -"])
def test_a_stream_stops_though_its_input_goes_on(unread, line):
    with unread(line, "--batch-size", 1) as process:
        try:
            print('{"source": "Hello"}\n' * 200, file=process.stdin, flush=True)
            assert process.wait(timeout=120) == 0
        finally:
            process.kill()
