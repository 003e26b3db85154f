"""The HTTP server of both receivers. It costs little CPU, since it shares the workers' cores."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, cast

import uvloop


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # The names are in lower case.
    body: bytes
    transport: asyncio.Transport

    def answer(self, status: int = 200, body: bytes = b"") -> None:
        if not self.transport.is_closing():
            head = b"HTTP/1.1 %d Answer\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
            self.transport.write(head + body)


class _Connection(asyncio.Protocol):
    """Reads one request at a time. A request whose sender dies before its end is dropped."""

    def __init__(self, receive: Callable[[Request], None]) -> None:
        self._receive = receive
        self._buffer = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if (end := self._buffer.find(b"\r\n\r\n")) < 0:
            return
        first, *lines = self._buffer[:end].decode("latin-1").split("\r\n")
        headers = {name.lower(): text for name, _, text in (line.partition(": ") for line in lines)}
        if len(self._buffer) >= end + 4 + int(headers.get("content-length", 0)):
            method, path, _ = first.split(" ")
            body, self._buffer = bytes(self._buffer[end + 4 :]), bytearray()
            self._receive(Request(method, path, headers, body, self._transport))


def listen(port: int, receive: Callable[[Request], None]) -> None:
    """Serve on loopback for ever. `receive` answers each request, at once or later."""

    async def serve() -> None:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(receive), "127.0.0.1", port, backlog=4096
        )
        await server.serve_forever()

    uvloop.run(serve())
