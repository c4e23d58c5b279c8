"""Turn a pretrained checkpoint into an archive, without training.

The archive needs no network, and works with `allennlp predict` and `allennlp evaluate`.
"""

import argparse
from pathlib import Path

from allennlp_t5heads.checkpoints.archive import config_for, write_archive
from allennlp_t5heads.checkpoints.inspection import count_parameters
from allennlp_t5heads.checkpoints.source import open_source
from allennlp_t5heads.commands import options
from allennlp_t5heads.files import new_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("archive", metavar="ARCHIVE", type=Path, help="the .tar.gz file to write")
    parser.add_argument("--prefix", help="text that the archive will put before each source")
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    with new_file(args.archive, args.force) as file:
        source = open_source(args.model)
        checkpoint = source.read().replace(config=config_for(source, args.prefix))
        write_archive(checkpoint, file)
    module = checkpoint.build()
    parameters, size = count_parameters(module)["total"], args.archive.stat().st_size
    report = {"archive": str(args.archive), "parameters": parameters, "bytes": size}
    text = f"Wrote {args.archive}: {parameters:,} parameters, {size / 1e6:.1f} MB."
    options.print_report(args, report, text)
