"""A child process with a log file, which never outlives its parent."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGTERM
from typing import BinaryIO, Self

from outbox.errors import OutboxError

# The watchdog's input closes when the parent dies, however it dies. Unlike PDEATHSIG, it reaches
# grandchildren, does not depend on the spawning thread, and works on macOS.
_WATCHDOG = 'read -r _; kill -s KILL -- "-$0"'


class ProcessError(OutboxError):
    """A local process ended, or did not get ready. The message's later lines are from its log."""


class Process:
    """A child in a process group of its own, which can be started again after it has ended."""

    def __init__(
        self,
        name: str,
        argv: Sequence[str | Path],
        *,
        log_path: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.name = name
        self.argv = list(argv)
        self.log_path = log_path
        self.env = env
        self.cwd = cwd
        self._child: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def returncode(self) -> int | None:
        return self._started().poll()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        """The output and errors of the process since its last start."""
        if self._child is None:
            return ""
        with self.log_path.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def start(self) -> Self:
        """Start the process, and return once it is ready."""
        if not self.running:
            self.spawn()
            self.wait_until(self.is_ready, "get ready")
        return self

    def spawn(self) -> None:
        """Start the process, and return at once."""
        self.kill()
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            try:
                self._child = self.launch(log)
            except OSError as error:
                raise ProcessError(f"cannot start {self.name}: {error}") from error
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def launch(self, log: BinaryIO) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self.argv,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=self.env,
            cwd=self.cwd,
            start_new_session=True,
        )

    def is_ready(self) -> bool:
        return True

    def wait_until(self, condition: Callable[[], object], goal: str, timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while True:
            ended = not self.running
            if condition():
                return
            if ended:
                raise self.failure(f"ended with code {self.returncode} before it could {goal}")
            if time.monotonic() > deadline:
                raise self.failure(f"did not {goal} in {timeout:g} s")
            time.sleep(0.05)

    def wait_for_log(self, text: str, timeout: float = 120) -> None:
        self.wait_until(lambda: text in self.log, f"log {text!r}", timeout)

    def wait(self, timeout: float = 120) -> int:
        """Wait for the process to end, and return its exit code."""
        try:
            return self._started().wait(timeout)
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not end in {timeout:g} s") from None

    def failure(self, what: str) -> ProcessError:
        tail = "\n".join(line[:400] for line in self.log.splitlines()[-15:])
        return ProcessError(f"{self.name} {what}\nThe end of {self.log_path}:\n{tail}")

    def signal(self, number: int, *, group: bool = False) -> None:
        """Signal the process, or with `group` its children too."""
        if self.running:
            (os.killpg if group else os.kill)(self.pid, number)

    def stop(self, timeout: float = 30) -> int | None:
        """Send SIGTERM, kill what is left after `timeout` seconds, and return the exit code."""
        if self._child is None:
            return None
        self.signal(SIGTERM)
        self.signal(SIGCONT, group=True)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout)
        finally:
            self.kill()
        return self.returncode

    def kill(self) -> None:
        """Kill the process and its children."""
        if self._watchdog is None and not self.running:
            return
        # macOS refuses to signal a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, SIGKILL)
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
            self._watchdog = None
        self._started().wait()

    def _started(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            raise ProcessError(f"{self.name} has not been started")
        return self._child
