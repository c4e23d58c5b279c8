"""Hub names, against a stand-in for the hub that fills a real cache folder."""

import functools
import logging
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from allennlp_t5heads.assembly import assemble
from allennlp_t5heads.checkpoints import location, open_source
from allennlp_t5heads.checkpoints.inspection import inspect_source
from allennlp_t5heads.errors import InputError
from support.checkpoint_edits import assert_same_logits, copy_checkpoint
from support.checkpoints import reference_model

NAME = "owner/tiny"
FIRST, SECOND = "a" * 40, "b" * 40


class Hub:
    def __init__(self, cache, commits):
        self.commits, self.main, self.online, self.downloads = commits, FIRST, True, []
        self.repository = cache / "models--owner--tiny"
        self.from_cache = functools.partial(huggingface_hub.hf_hub_download, cache_dir=cache)

    def model_info(self, name, revision, timeout):
        logging.getLogger("httpx").info("HTTP Request")
        if not self.online:
            raise ConnectionError()
        files = self.commits[revision or self.main].iterdir()
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file.name) for file in files])

    def download(self, name, filename, revision, local_files_only=False):
        if local_files_only:
            return self.from_cache(name, filename, revision=revision, local_files_only=True)
        self.downloads.append(filename)
        commit = revision or self.main
        snapshot = self.repository / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        if revision is None:
            (self.repository / "refs").mkdir(exist_ok=True)
            (self.repository / "refs" / "main").write_text(commit)
        return shutil.copy(self.commits[commit] / filename, snapshot)


@pytest.fixture
def hub(make_checkpoint, tiny_checkpoint, tmp_path, monkeypatch):
    first = copy_checkpoint(tiny_checkpoint, tmp_path / "first")
    for unwanted in ("pytorch_model.bin", "tf_model.h5", "README.md"):
        (first / unwanted).write_text("unwanted")
    hub = Hub(tmp_path / "cache", {FIRST: first, SECOND: make_checkpoint("t5")})
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: hub)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setattr(location.constants, "HF_HUB_OFFLINE", False)
    location.locate_on_hub.cache_clear()
    yield hub
    location.locate_on_hub.cache_clear()


def test_only_what_is_needed_is_downloaded(hub, tiny_checkpoint):
    with open_source(NAME) as source:
        inspect_source(source)
    configs = ["config.json", "generation_config.json"]  # transformers 4.20 writes only the first.
    assert hub.downloads == [name for name in configs if (tiny_checkpoint / name).exists()]
    assemble(NAME, load_weights=False)
    assert "model.safetensors" not in hub.downloads
    assemble(NAME)
    assert "model.safetensors" in hub.downloads
    assert len(hub.downloads) == len(set(hub.downloads))
    assert not {"pytorch_model.bin", "tf_model.h5", "README.md"} & set(hub.downloads)


def test_evaluate_does_not_show_its_requests(hub, run_allennlp, pairs_file):
    result = run_allennlp("evaluate", NAME, pairs_file, "-o", '{"model.beam_search.max_steps": 2}')
    assert "perplexity" in result.stdout and "HTTP Request" not in result.stderr


def test_a_push_between_two_downloads_changes_nothing(hub, tiny_checkpoint):
    location.locate(NAME)
    hub.main = SECOND
    assert_same_logits(assemble(NAME)[0], reference_model(tiny_checkpoint))


def test_a_revision_can_be_pinned(hub, make_checkpoint):
    assert_same_logits(assemble(f"{NAME}@{SECOND}")[0], reference_model(make_checkpoint("t5")))


@pytest.mark.parametrize("by_choice", [False, True])
def test_the_cache_serves_without_the_hub(hub, tiny_checkpoint, monkeypatch, by_choice):
    assemble(NAME)
    location.locate_on_hub.cache_clear()
    hub.downloads.clear()
    hub.online = by_choice
    monkeypatch.setattr(location.constants, "HF_HUB_OFFLINE", by_choice)
    assert_same_logits(assemble(NAME)[0], reference_model(tiny_checkpoint))
    assert hub.downloads == []


def test_without_the_hub_what_the_cache_lacks_is_named(hub):
    assemble(NAME, load_weights=False)
    location.locate_on_hub.cache_clear()
    hub.online = False
    with pytest.raises(InputError, match="no PyTorch weights.*Only its cached files.*Conn"):
        assemble(NAME)
    with pytest.raises(InputError, match="owner/other is not a folder.*spelling"):
        assemble("owner/other")


@pytest.mark.parametrize(
    "status, message",
    [
        (429, "limiting requests.*429.*Wait"),
        (503, "has a fault.*503.*Try again later"),
        (404, "no such model.*404.*spelling"),
    ],
)
def test_a_busy_hub_is_not_a_missing_model(monkeypatch, status, message):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setattr(location.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True, False)
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
        monkeypatch.setattr(location.constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(InputError, match=message):
            assemble("owner/busy")
