"""The one way that `allennlp` ends early: with a message, unless the program is at fault."""

import logging
import math
import os
import re
import signal
import sys
import time
from typing import Any, Callable, Optional

from allennlp.common.checks import ConfigurationError
from allennlp.common.util import SigTermReceived
from allennlp.data.data_loaders import WorkerError
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from allennlp_t5heads.commands import terminal
from allennlp_t5heads.files import NO_ROOM, lacks_room
from allennlp_t5heads.training.stopping import signals_go_to

_ECHO_SECONDS = 5
_OUT_OF_MEMORY = (
    "out of memory. Use smaller batches, fewer beams or shorter texts. In training, "
    'model.checkpoint_wrapper: {"type": "torch"} saves memory too.'
)
# torch and AllenNLP raise these as plain built-in errors, so only the text tells them apart.
_FAILED_ALLOCATION = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc")
_WRONG_TYPE = re.compile(r"Expected \w+ to be (a \w+|numeric)\b")
# What another process raised reaches us only as the text of its traceback.
_REMOTE_ERROR = re.compile(r'.*^ *File "[^\n]*\n.*?^ *[\w.]*?(\w+Error)(?:: |$)(.*)', re.M | re.S)
_REMOTE_MISTAKES = ("InputError", "ConfigurationError", "FileNotFoundError", "OSError")


def main(stock: Callable, prog: Optional[str] = None) -> None:
    command = " ".join(["allennlp", *sys.argv[1 : 3 if "t5heads" in sys.argv[1:2] else 2]])
    stopped_at = -math.inf

    def stop_once(number: int, frame: Any) -> None:
        """The end of a login sends several signals, and a second would cut the saving short."""
        nonlocal stopped_at
        if time.monotonic() > stopped_at + _ECHO_SECONDS:
            stopped_at = time.monotonic()
            raise SigTermReceived(number)

    terminal.outlast_readers()
    try:
        with signals_go_to(stop_once, ["SIGHUP", "SIGTERM"]):
            stock(prog)
    except (KeyboardInterrupt, SigTermReceived) as stop:
        usual = signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM
        cause = signal.Signals(stop.args[0]) if stop.args else usual
        print(f"{command}: stopped by {cause.name}.", file=sys.stderr)
        sys.exit(128 + cause)
    except BrokenPipeError:  # of a pipe that was named as an output file
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        message = None if os.environ.get("ALLENNLP_DEBUG") else describe_mistake(error)
        if message is None:
            raise
        # In a run, AllenNLP's "tqdm" logger writes to out.log and nowhere else.
        logging.getLogger("tqdm").info("The command failed.", exc_info=True)
        sys.exit(f"{command}: error: {message}")


def describe_mistake(error: Exception) -> Optional[str]:
    """What the user must put right, or None if the error may be the program's fault."""
    text = str(error)
    if isinstance(error, ConfigurationError):
        return text
    if isinstance(error, (ProcessRaisedException, WorkerError)):
        remote = _REMOTE_ERROR.match(text)
        if remote and remote[1] in _REMOTE_MISTAKES:
            return remote[2].strip()
    if isinstance(error, ProcessExitedException) and error.signal_name == "SIGKILL":
        return f"a training process was killed, probably because it ran {_OUT_OF_MEMORY}"
    if isinstance(error, MemoryError) or _FAILED_ALLOCATION.search(text):
        return _OUT_OF_MEMORY
    if lacks_room(error):
        return f"a file could not be written: {NO_ROOM}"
    if isinstance(error, OSError):
        return text
    if isinstance(error, TypeError) and _WRONG_TYPE.match(text):
        return f"a value in the config has the wrong type. {text}"
    return None
