"""Python child processes, each of which exchanges pickled values with its parent.

A child is a module that is run as a script. It opens its end of the link with
`multiprocessing.connection.Connection(int(sys.argv[1]))`, and ends when that closes.
"""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

IDLE_SECONDS = 60.0


def spawn(
    module: str, env: Mapping[str, str], *arguments: str, own_session: bool = False
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Return the process, and our end of the link. In its `own_session`, Ctrl-C spares it."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever default timeout the application has set
    with theirs:
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=own_session,
            ), ours
        except OSError:
            ours.close()
            raise


class ChildEnded(ChildProcessError):
    def __init__(self, code: int) -> None:
        super().__init__(f"the child process ended with code {code}")
        self.code = code


class Child:
    """A child that an event loop talks to. It is sent `setup` before anything else."""

    def __init__(
        self, module: str, env: Mapping[str, str], setup: object, *, own_session: bool = False
    ) -> None:
        self._process, self._socket = spawn(module, env, own_session=own_session)
        self._setup = setup
        self._writer: asyncio.StreamWriter | None = None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def send(self, value: object) -> None:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
            await self.send(self._setup)
        data = pickle.dumps(value)
        self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return pickle.loads(await self._reader.readexactly(size))
        except (EOFError, ConnectionError):
            raise ChildEnded(self.end()) from None

    def end(self) -> int:
        """Return its exit code, once it is certainly gone."""
        (self._writer or self._socket).close()
        self._process.kill()
        return self._process.wait()


class Children:
    """Keeps children between uses, for a while. The caller limits how many it borrows at once."""

    def __init__(self, start: Callable[[], Child]) -> None:
        self._start = start
        self._idle: dict[Child, asyncio.TimerHandle] = {}

    @contextmanager
    def borrow(self) -> Iterator[Child]:
        """A child whose borrower raises may be in the middle of some work, so it is ended."""
        for dead in [child for child in self._idle if not child.is_alive]:
            self._retire(dead)
        if self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
        else:
            child = self._start()
        try:
            yield child
        except BaseException:
            child.end()
            raise
        self._idle[child] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, child)

    def close(self) -> None:
        for child in list(self._idle):
            self._retire(child)

    def _retire(self, child: Child) -> None:
        self._idle.pop(child).cancel()
        child.end()
