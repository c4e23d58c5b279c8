"""What the verbs that make a vocabulary share: their texts, and where a checkpoint goes."""

import argparse
from typing import Iterator

from tqdm import tqdm

from allennlp_t5heads.checkpoints import Checkpoint, write_archive, write_folder
from allennlp_t5heads.commands import options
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


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        help="where to write the checkpoint; a name that ends in .tar.gz gives an archive",
    )
    options.add_force(parser)
    options.add_json(parser)


def write(checkpoint: Checkpoint, args: argparse.Namespace) -> str:
    """Writes the checkpoint, and returns what to tell the user about it."""
    writer = write_archive if args.folder.endswith(".tar.gz") else write_folder
    writer(checkpoint, args.folder, args.force, reads=args.data)
    return f"Wrote {args.folder}."
