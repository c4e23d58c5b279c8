"""Processes that start at once, being forked from a server that has imported AllenNLP already."""

import atexit
import functools
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds

_asking = threading.Lock()


class ForkedPython(subprocess.Popen):
    """A Popen for `["-m", module, ...]` or `["-c", program, ...]`.

    Its pid, streams, signals and exit status are real. A variable that is read on import, such as
    the locale, has no effect.
    """

    def _execute_child(self, arguments, *options):
        cwd, env = options[4:6]
        pipes = options[9:15]
        streams = [fd if fd != -1 else n for n, fd in enumerate((pipes[0], pipes[3], pipes[5]))]
        self._reports, theirs = Pipe()
        with _asking, theirs:
            sendfds(_server(), [*streams, theirs.fileno()])
        self._close_pipe_fds(*pipes)
        self._reports.send((arguments, os.path.abspath(cwd or "."), env or dict(os.environ)))
        self.pid = self._reports.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._reports.poll(timeout):
            with self._reports:
                self.returncode = self._reports.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


@functools.lru_cache(maxsize=None)
def _server():
    """Its socket. It ends when that closes."""
    ours, theirs = socket.socketpair()
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # A pool of threads would not survive a fork.
    program = f"import runpy; runpy.run_path({__file__!r})['_serve']({theirs.fileno()})"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", program], env=env, pass_fds=[theirs.fileno()]
        )
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def _serve(fd):
    del sys.path[0]  # the working directory
    importlib.import_module("allennlp_t5heads")
    import torch.multiprocessing
    from allennlp import commands
    from allennlp.common import plugins

    commands.import_plugins()
    # Each command would walk all of AllenNLP's packages again. It still imports listed plugins.
    plugins.import_module_and_submodules = lambda name, **options: None
    start = functools.partial(torch.multiprocessing.start_processes, start_method="fork")
    torch.multiprocessing.spawn = start  # Distributed workers start at once too.
    gc.freeze()

    requests = socket.socket(fileno=fd)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while requests.recv(1, socket.MSG_PEEK):
        fds = recvfds(requests, 4)
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _watch(fds[:3], Connection(fds[3]))
        for fd in fds:
            os.close(fd)
    os._exit(0)


def _watch(streams, reports):
    """Only a parent can learn how a process ended, so each gets one."""
    try:
        job = reports.recv()
        pid = os.fork()
        if pid == 0:
            reports.close()
            os._exit(_run(streams, *job))
        for fd in streams:
            os.close(fd)
        reports.send(pid)
        status = os.waitpid(pid, 0)[1]
        reports.send(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))
    finally:
        os._exit(0)


def _run(streams, arguments, cwd, env):
    """Does what Python would from its start to its end, and returns the exit status."""
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdin = open(0, encoding="utf-8", closefd=False)
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", closefd=False)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.path[:0] = [cwd, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    kind, target, *rest = arguments
    sys.argv[:] = [kind, *rest]
    status = 0
    try:
        if kind == "-m":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            exec(target, {"__name__": "__main__"})
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        return 120
    return status
