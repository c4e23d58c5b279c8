"""Keeps `start_method: "spawn"` working in AllenNLP's data loader."""

import sys
from types import SimpleNamespace

from allennlp.data.data_loaders import multiprocess_data_loader
from torch import multiprocessing


def repair() -> None:
    """The loader makes its progress bars' lock for forking, which spawned workers now refuse."""
    if sys.version_info >= (3, 11, 5):
        lock = multiprocessing.get_context("spawn").RLock  # suits a forked worker too
        multiprocess_data_loader.mp = SimpleNamespace(**{**vars(multiprocessing), "RLock": lock})
