"""Ways to run the `allennlp` command: in this process, in a forked one, and in a fresh one."""

import contextlib
import functools
import io
import logging
import os
import subprocess
import sys
from unittest import mock

from support.fork_server import ForkedPython


def run_allennlp(*args, env=None):
    """Runs the command here. Exits become a return code; other exceptions reach the test."""
    from allennlp.commands import main

    _import_plugins_once()

    argv = ["allennlp", *map(str, args)]
    stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2)
    )
    returncode = 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _as_strings(env)))
        stack.enter_context(
            mock.patch.multiple(
                sys, argv=argv, stdout=stdout, stderr=stderr, excepthook=sys.excepthook
            )
        )
        stack.enter_context(mock.patch("allennlp.commands.import_plugins"))
        stack.enter_context(_logging_to(stderr))
        try:
            main(prog="allennlp")
        except SystemExit as stop:
            if isinstance(stop.code, str):
                print(stop.code, file=stderr)
            returncode = 1 if isinstance(stop.code, str) else stop.code or 0
    texts = (stream.buffer.getvalue().decode() for stream in (stdout, stderr))
    return subprocess.CompletedProcess(argv, returncode, *texts)


def allennlp_command(*args, **options):
    """Runs the command in a process of its own, to its end."""
    return run_python("-m", "allennlp", *args, **options)


def start_allennlp(*args, **options):
    """Starts the command in a process of its own, and returns its Popen."""
    return start_python("-m", "allennlp", *args, **options)


def run_python(*args, input="", **options):
    with start_python(*args, **options) as process:
        try:
            texts = process.communicate(input)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *texts)


def start_python(*args, env=None, fresh=False, **options):
    """A Popen with three pipes of text, for `"-m", module, ...` or `"-c", program, ...`.

    A `fresh` interpreter takes seconds to start, and so does each of its workers. Ask for one only
    to test what happens on import.
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    options = {**pipes, "encoding": "utf-8", "env": {**os.environ, **_as_strings(env)}, **options}
    words = list(map(str, args))
    if fresh:
        return subprocess.Popen([sys.executable, *words], **options)
    return ForkedPython(words, **options)


@functools.lru_cache(maxsize=None)
def _import_plugins_once():
    """The command would walk all of AllenNLP's packages again at each call."""
    from allennlp.commands import import_plugins

    import_plugins()


def _as_strings(env):
    return {key: str(value) for key, value in (env or {}).items()}


@contextlib.contextmanager
def _logging_to(stream):
    """Logs as the command does, and undoes what `allennlp train` does to the root logger."""
    from allennlp_t5heads.notebook import logging_as_it_was

    with logging_as_it_was():
        logging.getLogger().addHandler(logging.StreamHandler(stream))
        logging.getLogger().setLevel(logging.INFO)
        logging.getLogger("allennlp.common.params").disabled = False  # as `evaluate` leaves it
        yield
