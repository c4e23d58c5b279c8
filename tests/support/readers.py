"""AllenNLP's data loader over a reader."""

from allennlp.common import Params
from allennlp.data import DataLoader, Vocabulary


def make_loader(reader, path, **keys):
    loader = DataLoader.from_params(Params({"quiet": True, **keys}), reader=reader, data_path=path)
    loader.index_with(Vocabulary())
    return loader
