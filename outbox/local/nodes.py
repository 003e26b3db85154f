"""Starts our Celery app as child processes, out of reach of the user's own configuration.

The children run in a folder of their own, which holds no `.env`, `celeryconfig` or `flowerconfig`.
A link there makes them import this very copy of the package.
"""

import os
import sys
from functools import partial
from pathlib import Path

from pydantic import SecretStr

from outbox.local.ports import LOOPBACK, is_listening
from outbox.local.process import Process
from outbox.settings import Settings

WORKER_READY = "ready to deliver"
_PACKAGE = Path(__file__).resolve().parents[1]


class Nodes:
    """Each method returns at once; `wait_until_ready` waits for all that were started."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.processes: list[Process] = []
        self._logs = folder
        self._home = folder / "run"
        self._home.mkdir(exist_ok=True)
        (self._home / "outbox").unlink(missing_ok=True)
        (self._home / "outbox").symlink_to(_PACKAGE)
        self._env = _inherited(self._home) | _as_environment(settings)
        if settings.log_level != "DEBUG":  # A worker logs at INFO that it is ready.
            self._env["OUTBOX_LOG_LEVEL"] = "INFO"
        self._workers: list[Process] = []
        self._listeners: dict[int, Process] = {}

    def worker(self, name: str) -> Process:
        self._workers.append(self._celery(name, "worker", f"--hostname={name}@%h"))
        return self._workers[-1]

    def beat(self, name: str) -> Process:
        return self._celery(name, "beat")

    def flower(self, port: int) -> str:
        options = (f"--address={LOOPBACK}", f"--port={port}")
        self._listeners[port] = self._celery("flower", "flower", *options)
        return f"http://{LOOPBACK}:{port}"

    def api(self, port: int) -> str:
        options = (f"--host={LOOPBACK}", f"--port={port}")
        self._listeners[port] = self._python("api", "outbox", "serve", *options)
        return f"http://{LOOPBACK}:{port}"

    def wait_until_ready(self) -> None:
        for worker in self._workers:
            worker.wait_for_log(WORKER_READY)
        for port, process in self._listeners.items():
            process.wait_until(partial(is_listening, port), f"listen on port {port}")

    def stop(self, timeout: float) -> None:
        for process in reversed(self.processes):
            process.stop(timeout)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def _celery(self, name: str, *arguments: str) -> Process:
        return self._python(name, "celery", "--quiet", "-A", "outbox", *arguments)

    def _python(self, name: str, module: str, *arguments: str) -> Process:
        argv = [sys.executable, "-P", "-m", module, *arguments]
        log_path = self._logs / f"{name}.log"
        self.processes.append(Process(name, argv, log_path=log_path, env=self._env, cwd=self._home))
        return self.processes[-1].start()


def _inherited(home: Path) -> dict[str, str]:
    foreign = ("CELERY_", "FLOWER_", "OUTBOX_")
    env = {name: text for name, text in os.environ.items() if not name.upper().startswith(foreign)}
    # The user's entries stay, behind ours: their handlers may need them.
    theirs = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    return env | {"PYTHONPATH": os.pathsep.join([str(home), *theirs]), "PYTHONUNBUFFERED": "1"}


def _as_environment(settings: Settings) -> dict[str, str]:
    return {
        f"OUTBOX_{name.upper()}": _as_text(value)
        for name, value in settings.given.items()
        if value is not None
    }


def _as_text(value: object) -> str:
    match value:
        case SecretStr():
            return value.get_secret_value()
        case tuple():
            return ",".join(map(_as_text, value))
        case Path():
            return str(value.absolute())
        case float():
            return f"{value:f}"
        case _:
            return str(value)
