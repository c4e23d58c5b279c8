"""Remove heads from a model, and refit the others to stand in for them.

The new archive is smaller and decodes with a smaller cache. Its heads keep their numbers.
"""

import argparse
import re
from functools import partial

from allennlp_t5heads.commands import surgery_options
from allennlp_t5heads.surgery import Head, prune_heads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    surgery_options.add_operation(parser)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "--fraction", type=float, metavar="F", help="remove this share of the heads, such as 0.25"
    )
    choice.add_argument(
        "--heads",
        type=_head,
        nargs="+",
        action="extend",
        metavar="SITE:LAYER:HEAD",
        help="remove these heads, such as cross:0:3; the sites are encoder, decoder and cross",
    )


def run(args: argparse.Namespace) -> None:
    surgery_options.operate(args, partial(prune_heads, fraction=args.fraction, heads=args.heads))


def _head(text: str) -> Head:
    match = re.fullmatch(r"(\w+):(\d+):(\d+)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not SITE:LAYER:HEAD, such as cross:0:3")
    return Head(match[1], int(match[2]), int(match[3]))
