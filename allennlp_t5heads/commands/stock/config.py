"""Reads a command's config, and keeps --force from destroying what the config names."""

import argparse
import re
from pathlib import Path
from typing import List

from allennlp.common import Params

from allennlp_t5heads.commands import terminal
from allennlp_t5heads.commands.ownership import is_our_config
from allennlp_t5heads.commands.stock.checks import check_training
from allennlp_t5heads.data.paths import files_of
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, refuse_to_overwrite, refuse_to_replace

_NAMES_A_FILE = re.compile("path|file|directory|model_name")


def checked_config(args: argparse.Namespace) -> Params:
    try:
        params = Params.from_file(args.param_path, getattr(args, "overrides", ""))
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).strip()
        raise InputError(f"the config or its overrides cannot be read. {reason}") from error
    if is_our_config(params.params):
        terminal.make_readable()
        check_training(params)
    if getattr(args, "force", False):
        if hasattr(args, "output_path"):
            refuse_to_overwrite(args.output_path, [args.param_path, *_files_named(params)])
        else:
            _refuse_to_delete_inputs(Path(args.serialization_dir), Path(args.param_path), params)
    return params


def _refuse_to_delete_inputs(folder: Path, config: Path, params: Params) -> None:
    # A run's own config.json is written again, so it is not lost.
    is_rewritten = config.resolve() == folder.resolve() / "config.json"
    for source in [Path.cwd(), None if is_rewritten else config, *_files_named(params)]:
        if source:
            refuse_to_replace(source, folder)


def _files_named(params: Params) -> List[PathLike]:
    named = [value for key, value in params.as_flat_dict().items() if _NAMES_A_FILE.search(key)]
    reader = params.params.get("dataset_reader")
    data = [file for value in named for file in files_of(value, reader)]
    return [*data, *(value for value in named if isinstance(value, str))]
