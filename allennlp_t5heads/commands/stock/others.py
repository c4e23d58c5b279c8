"""`find-lr`, `build-vocab` and `count-instances`, which only need their config checked."""

import argparse

from allennlp_t5heads.commands.stock.config import checked_config


def run(args: argparse.Namespace) -> None:
    checked_config(args)
    args.stock_run(args)
