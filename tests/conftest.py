"""Fixtures for every test: tiny checkpoints, a data file, a trained archive, and the command."""

import atexit
import gc
import json
import signal
import sys
from functools import lru_cache
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # so that tests can import `support`

gc.disable()  # The imports make a million objects, and none of them is garbage.
import allennlp_t5heads  # noqa: E402, F401  (repairs AllenNLP before any test imports it)
from support import checkpoints, commands, texts  # noqa: E402

gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)


def pytest_configure(config):
    """xdist would leave the files of a few slow tests to the end, when a core is idle."""
    config.option.loadscopereorder = False


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell makes its background jobs ignore SIGINT, which some tests send."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """`make_checkpoint(family)` gives a folder that all tests share: copy it to change it."""

    @lru_cache(maxsize=None)
    def make(family):
        return checkpoints.write_checkpoint(tmp_path_factory.mktemp(family), family)

    return make


@pytest.fixture(scope="session")
def tiny_checkpoint(make_checkpoint):
    """Like flan-t5-small: untied, gated, and with 3 heads of 8 in a width of 32."""
    return make_checkpoint("t5_v1_1")


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    """`support.texts.PAIRS` as a TSV file without a header."""
    path = tmp_path_factory.mktemp("data") / "pairs.tsv"
    path.write_text("".join(f"{en}\t{de}\n" for en, de in texts.PAIRS), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def run_allennlp():
    return commands.run_allennlp


@pytest.fixture(scope="session")
def allennlp_command():
    return commands.allennlp_command


@pytest.fixture(scope="session")
def tiny_config(tiny_checkpoint, pairs_file):
    """`tiny_config(folder, **model_keys)` writes a config that trains for four steps."""

    def write(folder, **model_keys):
        model_name = str(model_keys.pop("model_name", tiny_checkpoint))
        config = {
            "dataset_reader": {"type": "t5heads", "model_name": model_name},
            "train_data_path": str(pairs_file),
            "validation_data_path": str(pairs_file),
            "model": {
                "type": "t5heads",
                "model_name": model_name,
                "beam_search": {"beam_size": 2, "max_steps": 8},
                **model_keys,
            },
            "data_loader": {"batch_size": 4, "shuffle": False},
            "trainer": {
                "num_epochs": 1,
                "cuda_device": -1,
                "optimizer": {"type": "adamw", "lr": 1e-3},
            },
        }
        path = folder / "tiny_config.json"
        path.write_text(json.dumps(config, indent=2))
        return path

    return write


@pytest.fixture(scope="session")
def tiny_archive(tiny_config, tmp_path_factory):
    """The model.tar.gz from training `tiny_config`. Its parent is the run folder."""
    folder = tmp_path_factory.mktemp("trained")
    result = commands.run_allennlp("train", tiny_config(folder), "-s", folder / "run")
    assert result.returncode == 0, result.stderr
    return folder / "run" / "model.tar.gz"
