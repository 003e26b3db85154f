"""Starts the product's processes without the second or two that each would spend on imports.

They are forks of one server that has done the importing. Each has its own id, session, environment
and exit code, and takes signals. A test of start-up or of memory needs a plain `Process`.
"""

import os
import socket
import subprocess
import sys
import threading
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

from outbox.local.process import Process


class ForkedProcess(Process):
    """`argv` is the interpreter, followed by a script or by `-m` and a module."""

    def launch(self, log):
        # macOS's libraries may crash after a fork, and coverage begins when an interpreter does.
        if sys.platform != "linux" or "COVERAGE_PROCESS_CONFIG" in self.env:
            return super().launch(log)
        return Fork(list(map(str, self.argv[1:])), self.env, self.cwd or Path.cwd(), log)


class Fork:
    """As much of `subprocess.Popen` as `Process` uses."""

    def __init__(self, arguments, env, cwd, log):
        self._arguments, self._returncode = arguments, None
        self._reading = threading.Lock()
        self._link, theirs = Pipe()
        with theirs:
            socket.send_fds(_server()[1], [b"."], [theirs.fileno(), log.fileno()])
        self._link.send((arguments, dict(env), str(cwd)))
        self.pid = self._link.recv()

    def poll(self):
        with self._reading:
            if self._returncode is None and self._link.poll():
                self._returncode = self._link.recv()
        return self._returncode

    def wait(self, timeout=None):
        self._link.poll(timeout)  # Once the code has been sent, the link's end keeps it readable.
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self._returncode


@cache
def _server():
    ours, theirs = socket.socketpair()
    root = Path(__file__).parents[2]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-Pu", "-m", "tests.support.fork_server", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": str(root)},
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours
