"""What `predict` and `evaluate` share: opening the model, and writing an output."""

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ContextManager, List

from allennlp.common import logging as common_logging
from allennlp.models.archival import Archive

from allennlp_t5heads import checkpoints
from allennlp_t5heads.commands import terminal
from allennlp_t5heads.commands.inputs import data_files, inputs_of
from allennlp_t5heads.commands.ownership import import_waiting_plugins, is_our_model
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, Reads, new_file


def open_model(args: argparse.Namespace) -> Archive:
    if args.batch_size is not None and args.batch_size < 1:
        raise InputError(f"--batch-size is {args.batch_size}, but must be at least 1.")
    require_device(args.cuda_device)
    common_logging.FILE_FRIENDLY_LOGGING = args.file_friendly_logging
    terminal.use_utf8(sys.stdout)
    name = args.archive_file
    if is_our_model(name):
        terminal.make_readable()
    else:
        import_waiting_plugins()
    return checkpoints.open_model(
        name, args.cuda_device, args.overrides, args.weights_file, any_model=True
    )


def files_read(args: argparse.Namespace, archive: Archive, data_paths: List[Any]) -> List[str]:
    data = data_files(archive.config.params, data_paths)
    return [*inputs_of(args.archive_file), args.weights_file, *data]


def output_file(path: PathLike, reads: Reads) -> ContextManager[Path]:
    """These commands have no --force: they replace old outputs, and write to pipes and devices."""
    path = Path(path)
    if str(path).startswith(("/dev/std", "/dev/fd/")) or path.is_fifo() or path.is_char_device():
        return nullcontext(path)
    return new_file(path, replace_old=True, reads=reads, keep_unfinished=True)
