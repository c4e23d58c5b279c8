"""The data arguments of the verbs that build a vocabulary."""

import argparse
from typing import Iterator

from tqdm import tqdm

from allennlp_t5heads.data.lines import DEFAULT_ENCODING
from allennlp_t5heads.data.texts import read_texts


def add_texts(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        required=required,
        default=[],
        metavar="FILE",
        help="tables, JSON or plain text; every cell, value or line counts, sources and targets",
    )
    parser.add_argument(
        "--encoding", default=DEFAULT_ENCODING, help="the files' encoding (default: UTF-8)"
    )


def all_texts(args: argparse.Namespace) -> Iterator[str]:
    for path in args.data:
        texts = read_texts(path, args.encoding)
        yield from tqdm(texts, desc=path, unit=" texts", leave=False, disable=None)
