import sys
import tarfile

import nltk
import pytest
from allennlp.commands import train
from allennlp.common.plugins import import_plugins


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


@pytest.mark.classic
@pytest.mark.parametrize("ours", [True, False])
def test_only_our_runs_are_archived_without_compression(tmp_path, ours):
    (tmp_path / "vocabulary" / (".t5heads" if ours else "other")).mkdir(parents=True)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "best.th").write_bytes(bytes(100_000))
    path = tmp_path / "model.tar.gz"
    assert train.archive_model(str(tmp_path), include_in_archive=None) == str(path)
    with tarfile.open(path, "r:gz") as archive:
        assert archive.extractfile("weights.th").read() == bytes(100_000)
    assert (path.stat().st_size > 100_000) == ours
    assert list(tmp_path.glob("*.partial")) == []
