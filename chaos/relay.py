"""A network link on loopback that can be slow, or cut without either side being told."""

import asyncio
import json
import re
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from signal import SIGCONT, SIGSTOP, SIGUSR1
from typing import cast

import uvloop

from outbox.local.ports import LOOPBACK, free_port
from outbox.local.process import Process

# With test commands on, a mongod gives its own port in the first message to another member.
_CALLING_MEMBER = re.compile(rb"hostInfo\x00.{4}[^\x00]*:(\d+)\x00", re.DOTALL)


class Relay(Process):
    """Listens on `ports[target]` for each target port, and adds `delay` to each round trip.

    As on a real network, what was sent during a cut arrives once the link is mended.
    """

    def __init__(self, name: str, folder: Path, targets: Iterable[int], delay: float = 0) -> None:
        self.ports = {target: free_port() for target in targets}
        self._isolated = folder / f"{name}.isolated"
        argv = [sys.executable, "-m", "chaos.relay", json.dumps(self.ports), str(delay)]
        log_path, root = folder / f"{name}.log", Path(__file__).parents[1]
        super().__init__(name, [*argv, self._isolated], log_path=log_path, cwd=root)

    def is_ready(self) -> bool:
        return "listening" in self.log

    def cut(self) -> None:
        self.signal(SIGSTOP)

    def mend(self) -> None:
        self.signal(SIGCONT)

    def isolate(self, member: int | None) -> None:
        """Cut the mongod on this port off from the other members. Clients still reach them all."""
        self._isolated.write_text(json.dumps(member))
        self.signal(SIGUSR1)


class _Network:
    def __init__(self, delay: float, isolated: Path) -> None:
        self.delay = delay
        self.isolated: int | None = None
        self.held: set[_End] = set()
        self._path = isolated

    def reload(self) -> None:
        self.isolated = json.loads(self._path.read_text())
        held, self.held = self.held, set()
        for end in held:
            end.forward()


class _End(asyncio.Protocol):
    """One of a connection's two sockets. An empty chunk stands for the end of its stream."""

    def __init__(self, network: _Network) -> None:
        self.members: tuple[int, ...] = ()  # A connection between two mongods has their ports.
        self.other: _End | None = None
        self._network = network
        self._under_way: deque[bytes] = deque()
        self._due: deque[bytes] = deque()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._under_way.append(data)
        if self._network.delay:
            asyncio.get_running_loop().call_later(self._network.delay / 2, self._arrive)
        else:
            self._arrive()

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")

    def forward(self) -> None:
        if self._network.isolated in self.members:
            self._network.held.add(self)
            return
        while self.other and self._due:
            if not (data := self._due.popleft()):
                self.other.transport.close()
            elif not self.other.transport.is_closing():
                self.other.transport.write(data)

    def _arrive(self) -> None:
        self._due.append(self._under_way.popleft())
        self.forward()


class _Caller(_End):
    """The end that was accepted. Its first message shows who calls, and opens the other end."""

    def __init__(self, network: _Network, target: int) -> None:
        super().__init__(network)
        self._target = target
        self._connecting: asyncio.Task[None] | None = None

    def data_received(self, data: bytes) -> None:
        if self._connecting is None:
            if caller := _CALLING_MEMBER.search(data):
                self.members = (int(caller[1]), self._target)
            self._connecting = asyncio.create_task(self._connect())
        super().data_received(data)

    async def _connect(self) -> None:
        called = _End(self._network)
        called.other, called.members = self, self.members
        loop = asyncio.get_running_loop()
        try:
            await loop.create_connection(lambda: called, LOOPBACK, self._target)
        except OSError:
            self.transport.abort()
        else:
            self.other = called
            self.forward()


async def _serve(ports: dict[str, int], network: _Network) -> None:
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(SIGUSR1, network.reload)
    for target, port in ports.items():
        accept = partial(_Caller, network, int(target))
        await loop.create_server(accept, LOOPBACK, port, backlog=1024)
    print("listening", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(json.loads(sys.argv[1]), _Network(float(sys.argv[2]), Path(sys.argv[3]))))
