"""The HTTP connection pool: which addresses it may reach, whom it trusts, and by which proxy.

Requests use aiohttp's connector, writer and parser, but not its `ClientSession`. That would double
their processor time, for redirects, cookies and retries that a webhook must not have.
"""

import asyncio
import errno
import re
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from ipaddress import ip_address
from ssl import SSLContext
from typing import Any, NamedTuple, cast

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from outbox.endpoints.webhook.tls import MAX_CONTEXTS, default_context
from outbox.errors import ConfigurationError
from outbox.security.guard import Networks, is_allowed, refusal
from outbox.settings import Settings

# Shorter than common servers keep an idle connection (gunicorn 2 s, Node.js and uvicorn 5 s),
# so that a request is not written to a connection that the receiver is just closing.
KEEP_ALIVE_SECONDS = 1.5
MAX_HEADER_LINE = 32 * 1024
_LOOKUP_THREADS = 64
_KEPT_BYTES = 4096
_NO_TIMEOUT = aiohttp.ClientTimeout()  # The caller has one for the whole request.
_INTERIM = re.compile(rb"\A(?>\s*HTTP/1\.1 1.*?\n\r?\n)*\s*", re.DOTALL)
_BODY_THAT_MUST_NOT_BE = re.compile(
    rb"HTTP/1\.1 [23]04.*\n(content-length: *[1-9]|transfer-encoding:)", re.DOTALL | re.IGNORECASE
)


class AddressRefused(OSError):
    """The guard's refusal. An OSError, which aiohttp passes on as a failure to connect."""

    def __init__(self, reason: str) -> None:
        super().__init__(errno.EACCES, reason)


class Resolver(AbstractResolver):
    """Looks names up in threads of its own.

    uvloop runs only two look-ups at a time: two endpoints with slow DNS would hold up the rest.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_LOOKUP_THREADS, "outbox-dns")
        self._running: dict[str, asyncio.Future[list[str]]] = {}

    async def addresses(self, host: str) -> list[str]:
        lookup = self._running.get(host)
        if lookup is None:
            lookup = asyncio.get_running_loop().run_in_executor(self._threads, look_up, host)
            self._running[host] = lookup
            lookup.add_done_callback(partial(self._forget, host))
        return await asyncio.shield(lookup)

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=socket.IPPROTO_TCP,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in await self.addresses(host)
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _forget(self, host: str, lookup: asyncio.Future[list[str]]) -> None:
        del self._running[host]
        if not lookup.cancelled():
            lookup.exception()  # else logged as never retrieved, when every waiter timed out


class GuardedResolver(Resolver):
    """Leaves out the addresses that may not be used."""

    def __init__(self, allow_networks: Networks) -> None:
        super().__init__()
        self._allow_networks = allow_networks

    async def addresses(self, host: str) -> list[str]:
        found = await super().addresses(host)
        if allowed := [
            text for text in found if is_allowed(ip_address(text), self._allow_networks)
        ]:
            return allowed
        raise _resolves_inward()


class _TolerantHandler(ResponseHandler):
    """Keeps the status of an answer that aiohttp's parser refuses.

    Without the status, an event that was taken would be sent again. aiohttp drops it when a header
    is malformed, and also when the same packet has a fault further on, such as too long a body.
    """

    _start = b""  # of the answer to the present request

    def set_response_params(self, **parameters: Any) -> None:
        self._start = b""
        super().set_response_params(**parameters)

    def data_received(self, data: bytes) -> None:
        if len(self._start) < _KEPT_BYTES:
            self._start += data[:_KEPT_BYTES]
            if _BODY_THAT_MUST_NOT_BE.match(self._start):
                self.force_close()  # a body that came late would be taken for the next answer
        end = data.find(b"\r\n\r\n") + 4
        if 4 <= end < len(data):
            super().data_received(data[:end])
            data = data[end:]
        super().data_received(data)

    def set_exception(self, exc: Any, *cause: BaseException) -> None:
        if isinstance(exc, HttpProcessingError):
            exc.message = _INTERIM.sub(b"", self._start).partition(b"\n")[0].decode("latin-1")
        super().set_exception(exc, *cause)


class Response(NamedTuple):
    """An answer whose body may still be on its way. The caller must close it."""

    status: int
    headers: Mapping[str, str]
    content: aiohttp.StreamReader
    connection: Connection

    def close(self) -> None:
        """The connection returns to the pool only if both bodies have passed in full."""
        _abort_if_still_writing(self.connection)
        self.connection.release()


class Connections:
    def __init__(self, settings: Settings) -> None:
        self._allow_networks = settings.allow_networks
        self._loop = asyncio.get_running_loop()
        proxy = self.proxy = _read_proxy(settings)
        # The proxy is the operator's choice, and usually private: the guard is not for it.
        self._resolver = Resolver() if proxy else GuardedResolver(settings.allow_networks)
        self._connector = aiohttp.TCPConnector(
            limit=0,
            ssl=default_context(settings.ca_file),
            resolver=self._resolver,
            socket_factory=None if proxy else self._guarded_socket,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
        )
        protocol: type[ResponseHandler] = _TolerantHandler
        self._connector._factory = partial(protocol, loop=self._loop)
        self._route = lru_cache(MAX_CONTEXTS)(self._new_route)

    async def request(
        self,
        method: str,
        origin: URL,
        target: str,
        body: bytes,
        headers: Mapping[str, str],
        context: SSLContext | None,
    ) -> Response:
        """Send one request, and wait for the head of its answer. `target` is the path and query."""
        route = self._route(origin, context)
        connection = await self._connector.connect(route, [], _NO_TIMEOUT)
        try:
            protocol = cast(ResponseHandler, connection.protocol)
            protocol.set_response_params(
                read_until_eof=True,
                auto_decompress=False,
                read_bufsize=16 * 1024,
                max_line_size=MAX_HEADER_LINE,
                max_field_size=MAX_HEADER_LINE,
            )
            head: CIMultiDict[str] = route.headers.copy()  # These have Host, and a proxy's login.
            head.update(headers)
            head["Content-Length"] = str(len(body))
            if self.proxy and not route.is_ssl():
                target = f"{origin}{target}"
            writer = StreamWriter(protocol, self._loop)
            await writer.write_headers(f"{method} {target} HTTP/1.1", head)
            await writer.write(body, drain=False)
            while True:
                answer, content = await protocol.read()
                if answer.code == 101 or not 100 <= answer.code < 200:
                    return Response(answer.code, answer.headers, content, connection)
        except BaseException:
            _abort_if_still_writing(connection)
            connection.close()
            raise

    async def check_name(self, host: str) -> None:
        """For a proxied request. The proxy picks the address, so every one must be allowed."""
        found: list[str] = []
        with suppress(socket.gaierror):  # behind a proxy, outside names often do not resolve
            found = await self._resolver.addresses(host)
        if not all(is_allowed(ip_address(text), self._allow_networks) for text in found):
            raise _resolves_inward()

    async def close(self) -> None:
        await self._connector.close()
        await self._resolver.close()

    def _new_route(self, origin: URL, context: SSLContext | None) -> aiohttp.ClientRequest:
        """The connector reads from this where to connect. It is never sent itself."""
        return aiohttp.ClientRequest(
            "GET",
            origin,
            skip_auto_headers=["User-Agent", "Accept-Encoding"],
            proxy=self.proxy,
            ssl=context or True,
            # Through a proxy, aiohttp would look for a final dot in the certificate too.
            server_hostname=(origin.raw_host or "").rstrip("."),
        )

    def _guarded_socket(self, info: aiohttp.AddrInfoType) -> socket.socket:
        """The guard's final check, on the very address that is about to be connected to."""
        family, kind, protocol, _, address = info
        if reason := refusal(str(address[0]), self._allow_networks):
            raise AddressRefused(reason)
        return socket.socket(family, kind, protocol)


def _abort_if_still_writing(connection: Connection) -> None:
    """A plain close would keep the rest of the body until the receiver has read it."""
    protocol, transport = connection.protocol, connection.transport
    if protocol and transport and transport.get_write_buffer_size():
        protocol.force_close()
        protocol.abort()


def look_up(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _resolves_inward() -> AddressRefused:
    # The address is left out: a tenant could map the private network by it.
    return AddressRefused(
        "the host name resolves to an address that is not public: to send to it, "
        "add its network to OUTBOX_ALLOW_NETWORKS"
    )


def _read_proxy(settings: Settings) -> URL | None:
    if settings.proxy_url is None:
        return None
    with suppress(ValueError):
        if (proxy := URL(settings.proxy_url.get_secret_value())).host:
            return proxy
    raise ConfigurationError(
        "OUTBOX_PROXY_URL: write it as http://user:password@host:port, percent-encoding the login"
    )
