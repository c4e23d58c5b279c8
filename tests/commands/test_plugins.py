"""The quick start, in real processes: our models skip the slow imports, and others get them."""

import json
import shutil
import sys
from pathlib import Path

import nltk
from allennlp.common.plugins import import_plugins

import allennlp_t5heads_deferral as deferral
from support.commands import allennlp_command, run_python

SCRIPT = Path(sys.executable).with_name("allennlp")
SLOW = {"spacy", "torchvision", "nltk", "peft", "transformers.modeling_utils", "allennlp_models.rc"}


def imported_by(result):
    assert result.returncode == 0, result.stderr[-3000:]
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_predict_leaves_the_slow_libraries_alone(tiny_archive, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"source": "Hello"}\n')
    env = {"PYTHONPROFILEIMPORTTIME": 1}
    result = run_python(
        SCRIPT, "predict", tiny_archive, "in.jsonl", env=env, cwd=tmp_path, fresh=True
    )
    assert "torch" in imported_by(result) and not SLOW & imported_by(result)
    assert "predicted_text" in result.stdout


def test_a_name_from_another_plugin_brings_it_in_and_no_file_of_the_working_directory(
    tiny_archive, pairs_file, tmp_path
):
    for name in ("config.json", "best.th"):  # Elsewhere, allennlp_server.py would be a plugin.
        shutil.copy(tiny_archive.with_name(name), tmp_path)
    for name in ("data", "lm", "checklist", "datasets", "conllu", "allennlp_server"):
        (tmp_path / f"{name}.py").write_text("open('mark', 'w').close()")
    unused = {"type": "squad", "tokenizer": {"type": "whitespace"}}
    config = json.loads(tiny_archive.with_name("config.json").read_text())
    reader = {"type": "interleaving", "readers": {"a": config["dataset_reader"], "b": unused}}
    overrides = {"validation_dataset_reader": config["dataset_reader"], "dataset_reader": reader}
    arguments = ["evaluate", tiny_archive, pairs_file, "-o", json.dumps(overrides)]
    result = run_python(SCRIPT, *arguments, cwd=tmp_path, fresh=True)
    assert result.returncode == 0 and "perplexity" in result.stdout, result.stderr[-3000:]
    assert not (tmp_path / "mark").exists()


def test_a_models_folder_may_list_no_plugin(tiny_checkpoint, tmp_path):
    model = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    (model / "listed.py").write_text("open('mark', 'w').close()")
    (model / ".allennlp_plugins").write_text("listed\n")
    for name in (".", tiny_checkpoint):
        result = allennlp_command("t5heads", "inspect", name, cwd=model)
        assert result.returncode == 1 and ".allennlp_plugins would run code" in result.stderr
    assert not (model / "mark").exists()


def test_a_stand_in_acts_as_the_real_thing_until_it_is_replaced(monkeypatch):
    module = type(sys)("allennlp.example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with deferral.deferring():
        exec("from nltk import Tree\nimport nltk.tree\nkinds = [nltk.tree.Tree]", vars(module))
    assert isinstance(module.Tree, deferral.StandIn)
    assert isinstance(module.Tree("S", []), module.kinds[0])
    assert module.Tree.fromstring("(S a)") == nltk.Tree("S", ["a"])
    deferral.import_deferred()
    assert module.Tree is nltk.Tree and module.nltk is nltk


def test_finding_plugins_downloads_nothing(monkeypatch):
    def nothing_found(name):
        raise LookupError(name)

    downloads = []
    import_plugins()
    monkeypatch.delitem(sys.modules, "allennlp_models.rc.tools.narrativeqa")
    monkeypatch.setattr(nltk.data, "find", nothing_found)
    monkeypatch.setattr(nltk, "download", downloads.append)
    import_plugins()
    assert "allennlp_models.rc.tools.narrativeqa" in sys.modules
    assert downloads == []
