"""Starts the product's own processes, the way a deployment does."""

import os
import sys
from pathlib import Path

from outbox.local.ports import free_port, is_listening
from outbox.local.process import Process
from tests.support.forks import ForkedProcess

ROOT = Path(__file__).parents[2]
READY = "ready to deliver"
STARTUP = ROOT / "tests/support/startup"
_PYTHONPATH = f"{ROOT}{os.pathsep}{STARTUP}"
_SCRIPTS = Path(sys.executable).parent
# The interpreter and OpenSSL read these as they start, which a fork is too late for.
_READ_AT_START = ("PYTHON", "SSL_")


class Stack:
    """`env` may be changed before a process starts. Keywords override it; None unsets a name.

    Processes run in `folder`, where there is no `.env`, with the checkout on their PYTHONPATH.
    `outbox` and `celery` start as forks, unless the test sets a PYTHONPATH of its own.
    """

    def __init__(self, folder, env):
        self.folder = folder
        self.env = dict(env)
        self.processes = []
        self.workers = []
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def worker(self, **env):
        """Start a worker and return at once: see `wait_until_ready`."""
        self.workers.append(self._celery("worker", env))
        return self.workers[-1]

    def beat(self, **env):
        return self._celery("beat", env)

    def flower(self, **env):
        """Start Flower and wait until it listens at the process's `url`."""
        port = free_port()
        flower = self._celery("flower", {"FLOWER_PORT": port, **env})
        flower.url = f"http://127.0.0.1:{port}"
        flower.wait_until(lambda: is_listening(port), "listen")
        return flower

    def run(self, *argv, **env):
        """Start any command, such as `outbox` or `python`. The process's `wait()` is its code."""
        return self._start(Path(argv[0]).name, argv, env)

    def fork(self, module, *arguments, **env):
        """Start `python -m MODULE` with the product imported already."""
        return self._start(module, [sys.executable, "-m", module, *arguments], env, ForkedProcess)

    def wait_until_ready(self):
        """Wait for every worker that the test has not ended."""
        for worker in self.workers:
            if worker.running or worker.returncode > 0:
                worker.wait_for_log(READY)

    def environment(self, **env):
        path = f"{_SCRIPTS}{os.pathsep}{os.environ['PATH']}"
        merged = {**os.environ, "PATH": path, "PYTHONPATH": _PYTHONPATH, "PYTHONUNBUFFERED": 1}
        merged |= self.env | env
        return {name: str(value) for name, value in merged.items() if value is not None}

    def kill(self):
        for process in self.processes:
            process.kill()

    def _celery(self, command, env):
        return self._start(command, ["celery", "-A", "outbox", command], env)

    def _start(self, kind, argv, env, start=Process):
        name = f"{kind}-{len(self.processes) + 1}"
        argv = [str(argument) for argument in argv]
        needs_own_start = any(one.startswith(_READ_AT_START) for one in self.env | env)
        if argv[0] in ("outbox", "celery") and not needs_own_start:
            argv, start = [sys.executable, str(_SCRIPTS / argv[0]), *argv[1:]], ForkedProcess
        process = start(
            name,
            argv,
            log_path=self.folder / f"{name}.log",
            env=self.environment(**env),
            cwd=self.folder,
        )
        self.processes.append(process)
        return process.start()
