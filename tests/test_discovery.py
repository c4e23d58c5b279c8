"""Every way of reaching the plugin. test_packaging.py covers the usual one, with no flag."""

import json

import transformers

from support.commands import run_python

WITHOUT_HOOK = {"ALLENNLP_T5HEADS_AUTOLOAD": "0"}
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
CLASSIC = transformers.__version__ < "5"


def python(*arguments, cwd, env):
    result = run_python(*arguments, cwd=cwd, env=env, fresh=True)
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr
    return result.stdout


def test_a_program_that_imports_allennlp_models_first_gets_our_t5_and_no_freeze(tmp_path):
    program = """
import gc, allennlp_models.lm, allennlp_models.generation, allennlp_t5heads
from allennlp.models import Model
print(Model.by_name("t5").__module__, gc.get_freeze_count() > 1000)
"""
    # Only the classic stack can import allennlp-models without the hook.
    printed = python("-c", program, cwd=tmp_path, env=WITHOUT_HOOK if CLASSIC else {})
    assert printed.split() == ["allennlp_t5heads.stock_model", "False"]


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


def test_the_hook_reaches_the_spawned_processes_of_a_distributed_run(tiny_config, tmp_path):
    """Elsewhere the tests fork them."""
    overrides = json.dumps({"distributed": {"cuda_devices": [-1, -1]}})
    arguments = ["train", tiny_config(tmp_path), "-s", "run", "-o", overrides]
    python("-m", "allennlp", *arguments, cwd=tmp_path, env={})
    assert (tmp_path / "run/out_worker1.log").exists() and (tmp_path / "run/model.tar.gz").exists()


def test_a_flag_and_a_plugins_file_and_utf8_in_any_locale(tiny_archive, tmp_path):
    """With the hook off wherever AllenNLP can start without it."""
    (tmp_path / "in.jsonl").write_text('{"source": "Hello", "id": "Grüße"}\n', encoding="utf-8")
    (tmp_path / "listed.py").write_text("print('listed')")
    (tmp_path / "included.py").write_text("print('included')")
    (tmp_path / ".allennlp_plugins").write_text("allennlp_t5heads\nlisted\n")
    arguments = ["predict", tiny_archive, "in.jsonl", "--output-file", "out.jsonl"]
    arguments += ["--include-package", "included"]
    env = {**ASCII_LOCALE, **(WITHOUT_HOOK if CLASSIC else {})}
    printed = python("-m", "allennlp", *arguments, cwd=tmp_path, env=env)
    # AllenNLP's own command would fail to read that word, or write it with escapes.
    assert printed.split()[:2] == ["listed", "included"] and "Grüße" in printed
    assert "Grüße" in (tmp_path / "out.jsonl").read_text(encoding="utf-8")
