"""Two ways to run the `allennlp` command: in this process (quick), and in a real one."""

import contextlib
import functools
import io
import logging
import os
import subprocess
import sys
from unittest import mock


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


def allennlp_command(*args, env=None, cwd=None):
    """Runs the command in a process of its own, as a user would."""
    return subprocess.run(
        [sys.executable, "-m", "allennlp", *map(str, args)],
        env={**os.environ, **_as_strings(env)},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )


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
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    root.handlers = [*handlers, logging.StreamHandler(stream)]
    root.setLevel(logging.INFO)
    logging.getLogger("allennlp.common.params").disabled = False  # as `evaluate` leaves it
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.handlers = handlers
        root.setLevel(level)
