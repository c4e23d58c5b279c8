"""Ends the `allennlp` command with one message, not a traceback, when the user made a mistake."""

import logging
import os
import re
import sys
import tarfile
import traceback
import zlib
from typing import Callable, List, Optional

from allennlp import commands
from allennlp.commands.predict import _PredictManager
from allennlp.common import Params
from allennlp.common.checks import ConfigurationError
from allennlp.common.from_params import construct_arg
from allennlp.data.data_loaders import WorkerError
from allennlp.models.archival import extracted_archive
from torch.multiprocessing.spawn import ProcessRaisedException

_stock_main = commands.main

# What another process raised reaches us only as the text of its traceback.
_LAST_MISTAKE = re.compile(
    r".*^ *[\w.]*(?:InputError|ConfigurationError|FileNotFoundError): (.*)", re.M | re.S
)


def _main(prog: Optional[str] = None) -> None:
    try:
        _stock_main(prog)
    except Exception as error:
        mistake = None if os.environ.get("ALLENNLP_DEBUG") else describe_mistake(error)
        if mistake is None:
            raise
        _keep_in_log_files(error)
        sys.exit(f"allennlp {sys.argv[1]}: error: {mistake}")


def describe_mistake(error: Exception) -> Optional[str]:
    """What the user must put right, or None if the error may be the program's fault."""
    if isinstance(error, (ConfigurationError, OSError)):
        return str(error)
    if _raised_in(Params.from_file, error):
        return f"the config or its overrides cannot be read. {str(error).strip()}"
    if isinstance(error, UnicodeError) and _raised_in(_PredictManager._get_json_data, error):
        return f"the input is not UTF-8 ({error}). Save it with that encoding."
    if isinstance(error, ModuleNotFoundError) and error.name in _included_packages():
        return f"--include-package {error.name} is neither in this folder nor installed."
    if isinstance(error, TypeError) and _raised_in(construct_arg, error, directly=True):
        return f"a value in the config has the wrong type. {error}"
    if isinstance(error, (tarfile.TarError, EOFError, zlib.error)):
        if _raised_in(extracted_archive.__wrapped__, error):
            return f"the model is not a whole model.tar.gz archive ({error})."
    if isinstance(error, (ProcessRaisedException, WorkerError)):
        remote = _LAST_MISTAKE.match(str(error))
        if remote and '  File "' not in remote[1]:  # or another error followed it
            return remote[1].strip()
    return None


def _raised_in(function: Callable, error: Exception, directly: bool = False) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return function.__code__ in (codes[-1:] if directly else codes)


def _included_packages() -> List[str]:
    flag = re.compile(r"--include-package[ =](\w+)")
    return flag.findall(" ".join(sys.argv))


def _keep_in_log_files(error: Exception) -> None:
    """A run's out.log still gets the whole traceback."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    record = logging.LogRecord(__name__, logging.CRITICAL, __file__, 0, text, None, None)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler):
            handler.handle(record)


def repair() -> None:
    """Put the replacement in place."""
    commands.main = _main
