"""Python processes that start at once: each is a fork of a server that has imported torch and visgraft already.

They are real processes, to signal and to kill. What happens on import needs `subprocess` instead: which modules are
loaded, or a variable that a library reads only then, such as HF_HUB_OFFLINE.
"""

import atexit
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
# The server outlives the test that first needs it, so it must not see that test's variables.
_SERVERS_ENVIRONMENT = os.environ | ENVIRONMENT


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["processes_preload"])
    with mock.patch.dict(os.environ, _SERVERS_ENVIRONMENT, clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


class Process:
    """As `subprocess.Popen`, for Python followed by `-m MODULE`, `-c CODE` or a script. Its output is captured."""

    def __init__(self, words, *, cwd=".", **variables):
        self.args = python, *arguments = list(map(str, words))
        assert python == sys.executable
        self._outputs = tempfile.TemporaryDirectory()
        self._paths = [Path(self._outputs.name, name) for name in ("stdout", "stderr")]
        for path in self._paths:
            path.touch()
        environment = os.environ | ENVIRONMENT | variables
        self._process = _server().Process(target=_main, args=(arguments, environment, cwd, self._paths))
        self._process.start()
        self.pid = self._process.pid
        # Python would wait at its exit for a process that a failed test left running.
        atexit.register(self.kill)
        atexit.register(self._outputs.cleanup)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=300):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=300):
        self.wait(timeout)
        return tuple(path.read_text(encoding="utf-8", errors="surrogateescape") for path in self._paths)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.wait()
        finally:
            self.kill()


def _main(arguments, environment, cwd, paths):
    import numpy as np
    import torch

    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    multiprocessing.set_start_method(None, force=True)
    # Forks would share these, and ranks would then agree without being seeded.
    np.random.seed()
    torch.default_generator.seed()
    first, *rest = arguments
    try:
        if first == "-m":
            sys.argv = rest
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            sys.argv = [first, *rest[1:]]
            exec(rest[0], {"__name__": "__main__"})
        else:
            sys.argv = arguments
            runpy.run_path(first, run_name="__main__")
    finally:
        atexit._run_exitfuncs()
