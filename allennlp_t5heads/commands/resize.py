"""Give a trained model another attention_head_size.

Smaller heads approximate the old ones on your data, and larger heads compute exactly the same.
"""

import argparse
from functools import partial

from allennlp_t5heads.commands import options, surgery_options
from allennlp_t5heads.surgery import resize_heads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    surgery_options.add_operation(parser)
    options.add_count(parser, "--head-size", "the new size", required=True)
    options.add_count(parser, "--value-size", "the values' size, if it differs")


def run(args: argparse.Namespace) -> None:
    resize = partial(resize_heads, head_size=args.head_size, value_size=args.value_size)
    surgery_options.operate(args, resize)
