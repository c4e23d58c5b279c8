"""A terminal that shows our own messages and everyone's warnings. out.log gets the rest too.

Setting ALLENNLP_LOG_LEVEL or ALLENNLP_DEBUG leaves AllenNLP's logging as it is.
"""

import errno
import io
import json
import logging
import os
import stat
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable

from allennlp.common import logging as common_logging
from allennlp.common import tqdm as common_tqdm
from tqdm.contrib import DummyTqdmFile

from allennlp_t5heads.commands.ownership import is_our_config
from allennlp_t5heads.files import PathLike

# AllenNLP warns of these, though nothing is amiss.
_NEEDLESS_WARNINGS = (
    "patience was set to None",
    "completed its entire epoch",
    "Parameter local_rank for class",
    "vocabulary serialization directory",  # It holds what our reader and model put there.
)
_READABLE = logging.NullHandler()  # a mark, which lasts until logging is set up anew


class _Listened(io.FileIO):
    """A pipe or a terminal. Once nobody listens, as after `| head`, what is written is dropped."""

    ends_command = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            if self.ends_command and error.errno == errno.EPIPE:
                sys.exit(0)
            return len(data)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        return label + super().format(record)


def outlast_readers() -> None:
    """A command goes on writing its files after the reader of its output has left."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if os.name != "posix" or stream is None or stream is not getattr(sys, f"__{name}__"):
            continue
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            stream.flush()
            raw = io.BufferedWriter(_Listened(stream.fileno(), "w", closefd=False))
            lines = io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, lines)


def end_with_reader() -> None:
    """For a command whose only result is its standard output."""
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if isinstance(raw, _Listened):
        raw.ends_command = True


def wants_all_logs() -> bool:
    return bool(os.environ.get("ALLENNLP_LOG_LEVEL") or os.environ.get("ALLENNLP_DEBUG"))


def make_readable() -> None:
    if wants_all_logs():
        return
    root = logging.getLogger()
    for handler in root.handlers:
        handler.addFilter(_is_needed)
    root.addHandler(_READABLE)
    for handler in [h for h in root.handlers if type(h) is logging.StreamHandler]:
        handler.setStream(DummyTqdmFile(sys.stderr))  # writes above a progress bar
        handler.setFormatter(_PlainFormatter())
        handler.addFilter(_is_worth_showing)


def use_utf8(*streams: Any) -> None:
    """Whatever the locale, since most of mT5's languages fit no other encoding."""
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8")


def _is_needed(record: logging.LogRecord) -> bool:
    return not any(text in str(record.msg) for text in _NEEDLESS_WARNINGS)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    is_score = record.name.endswith(".metrics")  # The scores are in the table.
    is_news = record.name.startswith("allennlp_t5heads") and not is_score
    return is_news or record.levelno >= logging.WARNING


def prepare_logging(stock: Callable, serialization_dir: PathLike, *args: Any, **keys: Any) -> None:
    """Each training process, a distributed worker too, sets up its logging anew."""
    outlast_readers()
    stock(serialization_dir, *args, **keys)
    config = Path(serialization_dir, "config.json")
    if config.is_file() and is_our_config(json.loads(config.read_text(encoding="utf-8"))):
        make_readable()


def progress_bar(stock: Callable, *args: Any, **kwargs: Any) -> Any:
    """We draw our own bars for batches, so AllenNLP's go to out.log alone."""
    if _READABLE in logging.getLogger().handlers and not common_logging.FILE_FRIENDLY_LOGGING:
        if "desc" in kwargs:  # such as "loading instances", which can take minutes
            kwargs.update(file=sys.stderr, delay=3, leave=False, disable=None)
        else:
            log = SimpleNamespace(write=_log_progress, flush=lambda: None)
            kwargs.update(file=log, mininterval=10, position=0)
    return stock(*args, **kwargs)


def _log_progress(text: str) -> None:
    if text.strip():
        common_tqdm.logger.info(text.strip())
