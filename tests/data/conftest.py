import pytest
from allennlp.common import Params
from allennlp.data import DatasetReader


@pytest.fixture
def make_reader(tiny_checkpoint):
    def make(model_name=tiny_checkpoint, **keys):
        params = Params({"type": "t5heads", "model_name": str(model_name), **keys})
        return DatasetReader.from_params(params)

    return make


@pytest.fixture
def write(tmp_path):
    def write(text, name="data.tsv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return write
