"""Turn a pretrained checkpoint into an archive, without training.

The archive needs no network, and works with `allennlp predict` and `allennlp evaluate`.
"""

import argparse

from allennlp_t5heads.checkpoints import write_archive
from allennlp_t5heads.commands import options
from allennlp_t5heads.layers.precision import PRECISIONS
from allennlp_t5heads.t5_module import find_module_class


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_archive(parser)
    parser.add_argument("--prefix", help="text that the archive will put before each source")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="float32",
        help="the form in which the weights are stored, and predict",
    )
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    checkpoint = options.read_model(args)
    # This names a missing or odd tensor.
    checkpoint.build(find_module_class(checkpoint.module_type), device="meta")
    write_archive(checkpoint, args.archive, args.force, precision=args.precision)
    parameters, size = checkpoint.num_parameters, args.archive.stat().st_size
    report = {"archive": str(args.archive), "parameters": parameters, "bytes": size}
    text = f"Wrote {args.archive}: {parameters:,} parameters, {size / 1e6:.1f} MB."
    options.print_report(args, report, text)
