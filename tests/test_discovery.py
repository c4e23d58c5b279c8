"""Every way of reaching the plugin. test_packaging.py covers the usual one, with no flag."""

import json
import os
import subprocess
import sys

import pytest
import transformers

WITHOUT_HOOK = {"ALLENNLP_T5HEADS_AUTOLOAD": "0"}
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
CLASSIC = transformers.__version__ < "5"


def python(*arguments, cwd, env):
    command = [sys.executable, *map(str, arguments)]
    options = dict(cwd=cwd, env={**os.environ, **env}, capture_output=True, encoding="utf-8")
    result = subprocess.run(command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.classic
def test_our_t5_wins_when_allennlp_models_is_imported_first(tmp_path):
    program = """
import allennlp_models.lm, allennlp_models.generation, allennlp_t5heads
from allennlp.models import Model
print(Model.by_name("t5").__module__)
"""
    # Only the classic stack can import allennlp-models without the hook.
    printed = python("-c", program, cwd=tmp_path, env=WITHOUT_HOOK if CLASSIC else {})
    assert printed.startswith("allennlp_t5heads.")


def test_our_t5_stays_when_allennlp_models_is_imported_later():
    from allennlp.common.plugins import import_plugins
    from allennlp.models import Model

    import_plugins()
    assert Model.by_name("t5").__module__.startswith("allennlp_t5heads.")


def test_python_dash_m_needs_no_hook_even_in_a_spawned_worker(tiny_config, tmp_path):
    spawned = {"batch_size": 4, "num_workers": 1, "start_method": "spawn"}
    overrides = json.dumps({"data_loader": spawned, "validation_data_path": None})
    arguments = ["train", tiny_config(tmp_path), "-s", "run", "-o", overrides]
    python("-m", "allennlp_t5heads", *arguments, cwd=tmp_path, env=WITHOUT_HOOK)
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["training_loss"] > 0


@pytest.mark.classic
@pytest.mark.parametrize("way", ["flag", "file"] if CLASSIC else ["flag"])
def test_a_flag_or_a_plugins_file_and_utf8_in_any_locale(way, tiny_archive, tmp_path):
    """With the hook off wherever AllenNLP can start without it."""
    (tmp_path / "in.jsonl").write_text('{"source": "Grüße"}\n', encoding="utf-8")
    (tmp_path / "echo.py").write_text(
        "from allennlp_t5heads import T5HeadsPredictor\n"
        "T5HeadsPredictor.predict_batch_json = lambda self, lines: lines\n"
        "T5HeadsPredictor.predict_json = lambda self, line: line\n"
    )
    arguments = ["predict", tiny_archive, "in.jsonl", "--output-file", "out.jsonl"]
    if way == "flag":
        arguments += ["--include-package", "allennlp_t5heads", "--include-package", "echo"]
    else:
        (tmp_path / ".allennlp_plugins").write_text("allennlp_t5heads\necho\n")
    env = {**ASCII_LOCALE, **(WITHOUT_HOOK if CLASSIC else {})}
    assert "Grüße" in python("-m", "allennlp", *arguments, cwd=tmp_path, env=env)
    assert "Grüße" in (tmp_path / "out.jsonl").read_text(encoding="utf-8")
