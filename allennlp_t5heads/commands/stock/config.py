"""Reads a command's config, and refuses what would fail late or let --force destroy an input."""

import argparse
from pathlib import Path

from allennlp.common import Params

from allennlp_t5heads.commands import terminal
from allennlp_t5heads.commands.inputs import files_named
from allennlp_t5heads.commands.ownership import is_our_config
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.training.config_checks import check_training
from allennlp_t5heads.training.run_folder import RunFolder


def run(args: argparse.Namespace) -> None:
    """`find-lr` and `count-instances` only need their config checked."""
    checked_config(args)
    args.stock_run(args)


def checked_config(args: argparse.Namespace, writes_config: bool = False) -> Params:
    """A command that `writes_config` does not lose the config.json of a folder that it empties."""
    try:
        params = Params.from_file(args.param_path, getattr(args, "overrides", ""))
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).strip()
        raise InputError(f"the config or its overrides cannot be read. {reason}") from error
    if is_our_config(params.params):
        terminal.make_readable()
        check_training(params.params)
    if hasattr(args, "serialization_dir"):
        run = RunFolder(args.serialization_dir)
        args.serialization_dir = str(run.folder)
        is_own = Path(args.param_path).resolve() == run.folder.resolve() / "config.json"
        if args.force:
            config = None if is_own and writes_config else args.param_path
            run.check_before_deleting([*files_named(params), config])
    return params
