"""`allennlp train`."""

import argparse

from allennlp.commands.train import train_model

from allennlp_t5heads.commands.stock.config import checked_config

_FLAGS = ("recover", "force", "node_rank", "include_package", "dry_run", "file_friendly_logging")


def run(args: argparse.Namespace) -> None:
    params = checked_config(args)
    train_model(params, args.serialization_dir, **{flag: getattr(args, flag) for flag in _FLAGS})
