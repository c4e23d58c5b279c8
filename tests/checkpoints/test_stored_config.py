"""A model is data: opening one runs, writes, fetches and packs nothing that it names."""

import json
import pickle
import shutil
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
from allennlp.models import load_archive
from allennlp.predictors import Predictor

from allennlp_t5heads import T5HeadsModule, T5HeadsPredictor
from allennlp_t5heads.checkpoints import read_checkpoint
from allennlp_t5heads.checkpoints.adapter import BASE_KEY
from allennlp_t5heads.checkpoints.bundle import MANIFEST
from allennlp_t5heads.compat.serialization import HAS_WEIGHTS_ONLY
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import copy_checkpoint

# Importing this module leaves a mark, which is how a test sees that its name was resolved.
STRANGER = """
from logging import FileHandler
from pathlib import Path
from allennlp_t5heads import T5HeadsReader

Path("mark").touch()

class Reader(T5HeadsReader):
    pass
"""
PREDICT, EVALUATE = "predict {} in.jsonl", "evaluate {} pairs.tsv"
HANDLER = {"type": "logging.FileHandler", "filename": "mark"}
STOCK_TOKENIZER = {"type": "pretrained_transformer", "model_name": "absent"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, tiny_archive, pairs_file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(tiny_archive.parent, "run", ignore=shutil.ignore_patterns("*_state_*", "*.gz"))
    shutil.copy(pairs_file, "pairs.tsv")
    Path("in.jsonl").write_text('{"source": "Hello"}\n')
    Path("stranger.py").write_text(STRANGER)
    yield
    sys.modules.pop("stranger", None)


@pytest.fixture
def run(run_allennlp):
    return lambda line, model="run": run_allennlp(*line.format(model).split())


def store(changes, file="run/config.json"):
    """Sets keys, given by their dotted names, in a JSON file."""
    content = json.loads(Path(file).read_text())
    for name, value in changes.items():
        *parents, key = name.split(".")
        block = content
        for parent in parents:
            block = block.setdefault(parent, {})
        block[key] = value
    Path(file).write_text(json.dumps(content))


def packed(folder="run"):
    with tarfile.open("model.tar.gz", "w:gz") as archive:
        archive.add(folder, ".")
    return "model.tar.gz"


def assert_refused(result, cause):
    assert result.returncode == 1 and cause in result.stderr.splitlines()[-1], result.stderr
    assert not Path("mark").exists()


@pytest.mark.parametrize(
    "command, changes",
    [
        (PREDICT, {"dataset_reader": HANDLER}),
        (PREDICT, {"model": HANDLER}),
        (PREDICT, {"model": "stranger.Reader"}),
        (PREDICT, {"model.checkpoint_wrapper": "stranger.Reader"}),
        (PREDICT, {"model.beam_search.constraints": [HANDLER]}),
        (PREDICT, {"model.regularizer.regexes": [["t5.lm_head", "stranger.Reader"]]}),
        ("t5heads generate {} in.jsonl", {"validation_dataset_reader": HANDLER}),
        (EVALUATE, {"dataset_reader": {"type": "interleaving", "readers": {"a": HANDLER}}}),
        (EVALUATE, {"evaluation.batch_serializer": HANDLER}),
    ],
    ids=str,
)
def test_a_dotted_name_is_neither_imported_nor_built(run, command, changes):
    store(changes)
    assert_refused(run(command, packed()), "--include-package")


def test_no_module_of_allennlp_keeps_the_stock_way_to_load():
    modules = [vars(module) for name, module in sys.modules.items() if name.startswith("allennlp")]
    assert {own["load_archive"] for own in modules if "load_archive" in own} == {load_archive}


@pytest.mark.parametrize("load", [T5HeadsPredictor.load, load_archive, Predictor.from_path])
@pytest.mark.parametrize("has_bundle", [True, False])
def test_python_refuses_a_dotted_name_too(load, has_bundle):
    kind = "t5heads" if has_bundle else "simple_tagger"
    store({"dataset_reader": {"type": "stranger.Reader"}, "model.type": kind})
    if not has_bundle:
        shutil.rmtree(Path("run", MANIFEST).parent)
    for name in ("run", packed()):
        with pytest.raises(InputError, match="Reader, but a model may only name|not a T5"):
            load(name)
    assert not Path("mark").exists()


@pytest.mark.parametrize(
    "command",
    [
        PREDICT,
        "t5heads inspect {}",
        "t5heads import {} new.tar.gz",
        "t5heads precompute {} new.tar.gz",
        "t5heads rank {} pairs.tsv",
    ],
)
def test_the_manifest_names_no_attention_of_its_own(run, command):
    store({"geometry.encoder_attention.type": "stranger.Reader"}, f"run/{MANIFEST}")
    assert_refused(run(command), "--include-package stranger")
    with pytest.raises(InputError, match="--include-package stranger"):
        T5HeadsModule.from_pretrained_module("run", load_weights=False)


def test_an_included_package_may_be_named_for_parts_of_the_right_kind(run):
    store({"dataset_reader.type": "stranger.Reader"})
    assert_refused(run(PREDICT + " --include-package json"), "--include-package stranger")
    assert "predicted_text" in run(PREDICT + " --include-package stranger").stdout
    Path("mark").unlink()
    store({"dataset_reader": {**HANDLER, "type": "stranger.FileHandler"}})
    assert_refused(run(PREDICT + " --include-package stranger"), "is not a DatasetReader")


def test_a_dotted_name_in_the_users_own_config_trains(tiny_config, run_allennlp, tmp_path):
    name = "allennlp_t5heads.attention.dot_product.DotProductAttention"
    config = tiny_config(tmp_path, load_weights=False, module={"encoder_attention": name})
    assert run_allennlp("train", config, "-s", "own").returncode == 0
    assert read_checkpoint("own/model.tar.gz").geometry.encoder_attention["type"] == name


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"dataset_reader.serialization_dir": "mark"}, "dataset_reader.serialization_dir"),
        ({"model.serialization_dir": "mark"}, "model.serialization_dir"),
        ({"model.saved_weights": "other.th"}, "model.saved_weights"),
        ({"model.vocab": {"type": "from_files", "directory": "."}}, "model.vocab"),
        ({"model.lora._pretrained": {"archive_file": "other"}}, "model.lora._pretrained"),
        ({"model.type": "simple_tagger"}, "'simple_tagger', which is no part of a T5"),
        ({"model.type": "multitask"}, "'multitask', which is no part of a T5"),
        ({"dataset_reader": {"type": "babi"}}, "'babi', which is no part of a T5"),
        *[
            (
                {
                    "dataset_reader": {
                        "type": "seq2seq",
                        "source_tokenizer": {**STOCK_TOKENIZER, "tokenizer_kwargs": {key: "mark"}},
                    }
                },
                f"tokenizer_kwargs.{key}",
            )
            for key in ("trust_remote_code", "cache_dir", "vocab_file")
        ],
    ],
    ids=str,
)
def test_no_key_opens_another_place(run, changes, cause):
    store(changes)
    assert_refused(run(PREDICT), cause)


@pytest.mark.parametrize("loader", [HANDLER, {"batch_sampler": "stranger.Reader"}], ids=str)
def test_the_runs_own_loader_is_not_built(run, loader):
    store({"data_loader": loader})
    assert "perplexity" in run(EVALUATE).stdout and not Path("mark").exists()


def test_surgery_checks_the_reader_too_and_an_override_is_the_users_own(run):
    store({"dataset_reader.parts._pretrained": {"archive_file": "other"}})
    assert_refused(run("t5heads rank {} pairs.tsv"), "dataset_reader.parts._pretrained")
    assert T5HeadsPredictor.from_path("run", overrides={"dataset_reader.parts": None})


@pytest.mark.parametrize("command", [PREDICT, "t5heads import {} new.tar.gz"])
@pytest.mark.parametrize(
    "name", ["vocabulary/.lock", "vocabulary/.t5heads/added_tokens.json", "config.json", "best.th"]
)
def test_a_link_in_place_of_a_runs_own_file_is_not_followed(run, command, name):
    file = Path("run", name)
    file.touch()
    file.symlink_to(Path(shutil.move(str(file), "elsewhere")).resolve())
    if (command, name) == (PREDICT, "best.th"):  # They may be on another disk.
        assert "predicted_text" in run(command).stdout
    else:
        assert_refused(run(command), f"has a link in place of {name}")


def test_no_link_leads_out_by_way_of_a_folder_or_a_checkpoint(run):
    Path("run/model_state_e1_b0.th").symlink_to(Path(shutil.copy("run/best.th", ".")).resolve())
    assert_refused(run("t5heads average {} new.tar.gz --last 1"), "link in place of model_state")
    Path("run/vocabulary/.t5heads").rename("run/bundle")
    Path("run/vocabulary/.t5heads").symlink_to("../bundle")
    assert_refused(run(PREDICT), "link in place of vocabulary/.t5heads")


def test_a_tokenizers_own_code_is_never_offered(run, monkeypatch):
    shutil.rmtree(Path("run", MANIFEST).parent)
    Path("own").mkdir()
    Path("own/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}')
    Path("own/tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.T", null]}}')
    Path("own/own.py").write_text("open('mark', 'w').close()")
    indexers = {"tokens": {"type": "pretrained_transformer", "model_name": "own"}}
    reader = {"type": "sequence_tagging", "token_indexers": indexers}
    store({"model": {"type": "simple_tagger"}, "dataset_reader": reader})
    monkeypatch.setattr("builtins.input", lambda question: "y")
    assert_refused(run(PREDICT), "brings code of its own")


@pytest.mark.parametrize(
    "language, cause",
    [("stranger", "sets dataset_reader.tokenizer.language"), ("zz_a_sm", "spaCy")],
)
def test_spacy_neither_imports_nor_installs_what_a_model_names(run, language, cause):
    shutil.rmtree(Path("run", MANIFEST).parent)
    tokenizer = {"type": "spacy", "language": language}
    reader = {"type": "text_classification_json", "tokenizer": tokenizer}
    store({"model": {"type": "simple_tagger"}, "dataset_reader": reader})
    with mock.patch("subprocess.run", side_effect=AssertionError):
        assert_refused(run(PREDICT), cause)


def test_opening_builds_no_bleu_tokenizer_that_would_download(run):
    store({"model.bleu_tokenizer": "flores200"})
    with mock.patch("sacrebleu.metrics.BLEU.__init__", side_effect=AssertionError):
        for command in (PREDICT, "t5heads generate {} in.jsonl", "t5heads rank {} pairs.tsv"):
            assert run(command).returncode == 0


def test_a_stored_config_is_not_jsonnet(run):
    Path("secret.txt").write_text("hunter2")
    text = Path("run/config.json").read_text().rstrip()
    Path("run/config.json").write_text(text + ' + {dataset_reader+: {a: importstr "secret.txt"}}')
    for name in ("run", packed()):
        assert_refused(run(PREDICT, name), "config.json is not a JSON object")
        with pytest.raises(InputError, match="config.json is not a JSON object"):
            load_archive(name)


def test_a_published_folder_cannot_pass_for_a_run(run, tiny_checkpoint):
    stored = {"model": {"type": "t5", "model_name": "run"}, "dataset_reader": HANDLER}
    copy_checkpoint(tiny_checkpoint, Path("published"), **stored)
    shutil.copytree("run/vocabulary", "published/vocabulary")
    line = "t5heads generate {} in.jsonl --max-steps 4"
    assert run(line, "published").stdout == run(line, tiny_checkpoint).stdout != ""
    Path("published/config.json").write_text(json.dumps(stored))
    assert_refused(run(PREDICT, "published"), "config.json lacks vocab_size")


@pytest.mark.parametrize(
    "key, has_bundle",
    [("archive_file", True), *product(["model_name", "archive_file", BASE_KEY], [False])],
)
def test_a_stored_address_is_not_fetched(run, key, has_bundle):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/model.tar.gz"
        if not has_bundle:
            shutil.rmtree(Path("run", MANIFEST).parent)
        store({"model": {"type": "t5" if key == "model_name" else "from_archive", key: address}})
        if key == BASE_KEY:
            Path("run/config.json").unlink()
            Path("run/adapter_config.json").write_text(json.dumps({key: address}))
        result = run(PREDICT)
        server.shutdown()
    assert_refused(result, "no part of a T5" if has_bundle else "is never fetched")
    assert requests == []


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_another_kind_of_model_unpickles_only_tensors(run):
    shutil.rmtree(Path("run", MANIFEST).parent)
    store({"model": {"type": "simple_tagger"}, "dataset_reader": {"type": "sequence_tagging"}})
    torch.save({"weight": Touch()}, "run/best.th")
    assert_refused(run(PREDICT), "objects other than tensors")


class Script(torch.nn.Module):
    @torch.jit.export
    def __getstate__(self):
        return torch.zeros(1), self.training

    @torch.jit.export
    def __setstate__(self, state):
        torch.save(state[0], "mark")
        self.training = state[1]


@pytest.mark.skipif(HAS_WEIGHTS_ONLY, reason="later releases have neither of these ways in")
def test_old_libraries_run_neither_a_pickled_vocabulary_nor_torchscript(run):
    bundle = Path("run", MANIFEST).parent
    store({"tokenizer_class": "TransfoXLTokenizer"}, bundle / "tokenizer_config.json")
    (bundle / "vocab.pkl").write_bytes(pickle.dumps(Touch()))
    store({"dataset_reader": {"type": "seq2seq", "source_tokenizer": STOCK_TOKENIZER}})
    assert_refused(run(PREDICT), "objects other than tensors")

    shutil.rmtree(bundle)
    store({"model": {"type": "simple_tagger"}, "dataset_reader": {"type": "sequence_tagging"}})
    torch.jit.save(torch.jit.script(Script()), "script.th")
    shutil.move("script.th", "run/best.th")
    Path("mark").unlink(missing_ok=True)
    assert_refused(run(PREDICT), "objects other than tensors")


def test_another_kind_of_model_has_no_part_unpickle_or_write(run, tiny_checkpoint):
    shutil.rmtree(Path("run", MANIFEST).parent)
    torch.save({"weight": Touch()}, "other.th")
    embedder = {"type": "pretrained_transformer", "model_name": str(tiny_checkpoint)}
    embedders = {"token_embedders": {"a": {**embedder, "override_weights_file": "other.th"}}}
    model = {"type": "simple_tagger", "text_field_embedder": embedders}
    store({"model": model, "dataset_reader.serialization_dir": "mark"})
    assert_refused(run(PREDICT), "dataset_reader.serialization_dir")

    store({"dataset_reader": {"type": "sequence_tagging"}})
    key = "model.text_field_embedder.token_embedders.a.override_weights_file"
    assert_refused(run(PREDICT), f"sets {key} in")
    assert_refused(run(f'{PREDICT} -o {{{{"{key}":"other.th"}}}}'), "objects other than tensors")


def test_another_kind_of_model_reads_no_file_that_it_names(run):
    Path("tags.txt").write_text("big/A dog/N\n")
    Path("vectors.txt").write_text("dog 1 2\n")
    for name in ("tokens", "BIO"):  # They only share their names with a namespace and an encoding.
        Path(name).mkdir()
    embedding = {"embedding_dim": 2, "pretrained_file": "vectors.txt", "vocab_namespace": "tokens"}
    config = {
        "dataset_reader": {"type": "sequence_tagging", "word_tag_delimiter": "/"},
        "train_data_path": "tags.txt",
        "model": {
            "type": "simple_tagger",
            "label_encoding": "BIO",
            "calculate_span_f1": False,
            "text_field_embedder": {"token_embedders": {"tokens": embedding}},
            "encoder": {"type": "pass_through", "input_dim": 2},
        },
        "data_loader": {"batch_size": 1},
        "trainer": {"num_epochs": 1, "optimizer": "adam", "cuda_device": -1},
    }
    Path("tagger.json").write_text(json.dumps(config))
    assert run("train tagger.json -s run --force").returncode == 0
    assert run("evaluate {} tags.txt", "run/model.tar.gz").returncode == 0

    for key, value in [
        ("data_loader.data_path", "tags.txt"),
        ("dataset_reader.token_indexers.tokens.vocab_file", "absent.txt"),
        ("dataset_reader.token_indexers.tokens.model_name", "tokens"),
        ("model.encoder.lexicon", "vectors.txt"),
        ("model.encoder.options", "file:///absent.json"),
    ]:
        Path("run/config.json").write_text(json.dumps(config))
        store({key: value})
        assert_refused(run("evaluate {} tags.txt"), f"sets {key} in")

    Path("run/config.json").write_text(json.dumps(config))
    Path("run/vocabulary/labels.txt").unlink()
    Path("run/vocabulary/labels.txt").symlink_to("../../tags.txt")
    assert_refused(run("evaluate {} tags.txt"), "a link in place of vocabulary/labels.txt")


def test_import_packs_nothing_from_outside_the_run(run, tmp_path):
    Path("private").mkdir()
    Path("private/key.txt").write_text("hunter2")
    Path("run/notes.txt").write_text("kept")
    Path("run/tags.txt").symlink_to(tmp_path / "private/key.txt")
    Path("run/linked").symlink_to(tmp_path / "private")
    patterns = ["*.txt", "linked", "linked/*", "../private", str(tmp_path / "private")]
    store({"include_in_archive": patterns})
    result = run("t5heads import {} new.tar.gz")
    assert b"hunter2" not in Path("new.tar.gz").read_bytes()
    assert read_checkpoint("new.tar.gz").files["notes.txt"] == b"kept"
    for name in ("tags.txt", "linked/key.txt", "../private", tmp_path / "private"):
        assert f"{name}: it is" in result.stderr


def test_a_data_path_written_as_json_loses_its_folders_too(run, tmp_path):
    pairs = str(tmp_path / "pairs.tsv")
    paths = {"train_data_path": {"de": [pairs, "more.tsv"]}, "validation_data_path": [pairs]}
    store({key: json.dumps(value) for key, value in paths.items()})
    assert run("t5heads import {} new.tar.gz").returncode == 0
    config = read_checkpoint("new.tar.gz").config
    stored = [json.loads(config[key]) for key in paths]
    assert stored == [{"de": ["./pairs.tsv", "more.tsv"]}, ["./pairs.tsv"]]


def test_the_hub_caches_own_links_are_followed(run, tiny_checkpoint):
    Path("run/vocabulary/tags.txt").write_text("noun\n")
    Path("blobs").mkdir()
    for number, original in enumerate([Path("run"), tiny_checkpoint]):
        for index, file in enumerate(filter(Path.is_file, original.rglob("*"))):
            link = Path("snapshots", str(number), file.relative_to(original))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(shutil.copy(file, f"blobs/{number}-{index}")).resolve())
        result = run(f"t5heads import snapshots/{number} {number}.tar.gz")
        assert result.returncode == 0 and "Leaving out" not in result.stderr
    assert read_checkpoint("0.tar.gz").files["vocabulary/tags.txt"] == b"noun\n"


def test_a_linked_generation_config_must_be_one(run, tiny_checkpoint):
    file = copy_checkpoint(tiny_checkpoint, Path("published")) / "generation_config.json"
    Path("login.json").write_text('{"password": "hunter2", "temperature": 0.2}')
    file.unlink(missing_ok=True)
    file.symlink_to("../login.json")
    assert_refused(run("t5heads import {} new.tar.gz", "published"), "links to some other file")


@pytest.mark.parametrize(
    "name", ["added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"]
)
def test_nothing_behind_a_linked_tokenizer_file_is_packed(run, tiny_checkpoint, name):
    file = copy_checkpoint(tiny_checkpoint, Path("published")) / name
    Path("login.json").write_text('{"hunter1": "hunter2"}')
    file.unlink(missing_ok=True)
    file.symlink_to("../login.json")
    result = run("t5heads export {} new", "published")
    assert (name in result.stderr) == bool(result.returncode) == (name == "added_tokens.json")
    assert not any(b"hunter" in each.read_bytes() for each in Path().glob("new/*"))
