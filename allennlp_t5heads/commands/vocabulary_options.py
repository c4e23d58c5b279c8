"""What `trim` and `add-tokens` share: where the changed checkpoint goes."""

import argparse

from allennlp_t5heads.checkpoints import Checkpoint, write_archive, write_folder
from allennlp_t5heads.commands import options


def add_model_and_output(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        help="where to write the checkpoint; a name that ends in .tar.gz gives an archive",
    )
    options.add_force(parser)
    options.add_json(parser)


def write(checkpoint: Checkpoint, args: argparse.Namespace) -> str:
    """Writes the checkpoint, and returns what to tell the user about it."""
    is_archive = args.folder.endswith(".tar.gz")
    writer = write_archive if is_archive else write_folder
    writer(checkpoint, args.folder, args.force, reads=[args.model, *args.data])
    if is_archive or not checkpoint.prefix:
        return f"Wrote {args.folder}."
    return (
        f"Wrote {args.folder}. A folder stores no prefix: pass {checkpoint.prefix!r} as "
        "source_prefix or --prefix when you use it."
    )
