"""Reading a request's body within limits on its size, its time and the server's memory."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from outbox.errors import InvalidInput, TooLarge
from outbox.web.slots import RequestSlots

BODY_TIMEOUT = 60.0
SMALL_BODY = 64 * 1024
MAX_BODY_BYTES = 512 * 1024 * 1024

_HUGE_BODY = 2 * 1024 * 1024
_LARGE_AT_ONCE = 4
# A small body is parsed before its request has a slot, and JSON can grow by this factor.
_PARSED_FACTOR = 24


class _ByteBudget:
    """Counts the bytes that requests hold. A sender gets half, and the administrator any number."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()

    @contextmanager
    def of(self, sender: str | None) -> Iterator[Callable[[int], None]]:
        """Give a function that raises what one request holds to a size."""
        held = 0

        def grow(size: int) -> None:
            nonlocal held
            if sender is None:
                return
            more = size - held
            if max(self._taken.total() + more, 2 * (self._taken[sender] + more)) > MAX_BODY_BYTES:
                raise HTTPException(503, "too many bodies are arriving: try again")
            self._taken[sender] += more
            held = size

        try:
            yield grow
        finally:
            if sender is not None and held:
                self._taken -= Counter({sender: held})


class LargeBodies:
    """A body that is not small waits in a temporary file until there is memory for it.

    So a slow upload holds no memory that others need, and small requests never wait for large.
    Nobody but the administrator gets more than half of the room, however long their requests take.
    """

    def __init__(self) -> None:
        self._large = RequestSlots(_LARGE_AT_ONCE, BODY_TIMEOUT)
        self._huge = RequestSlots(1, BODY_TIMEOUT)
        self._in_files, self._parsed = _ByteBudget(), _ByteBudget()

    @asynccontextmanager
    async def receive(self, request: Request, limit: int, advice: str) -> AsyncIterator[IO[bytes]]:
        sender = sender_of(request)
        with (
            SpooledTemporaryFile(SMALL_BODY) as file,
            self._in_files.of(sender) as grow,
            self._parsed.of(sender) as grow_parsed,
        ):

            def write(chunk: bytes) -> None:
                if (size := file.tell() + len(chunk)) > SMALL_BODY:
                    grow(size)
                file.write(chunk)

            size = await _receive(request, limit, advice, write)
            file.seek(0)
            if sender and size <= SMALL_BODY:
                grow_parsed(size * _PARSED_FACTOR)
            if size <= SMALL_BODY:
                yield file
            else:
                slots = self._huge if size > _HUGE_BODY else self._large
                async with self._large.share_of(sender), slots.take():
                    yield file


def sender_of(request: Request) -> str | None:
    """Return the tenant of a token, "" for a stranger, or None for the administrator."""
    if admin := getattr(request.state, "outbox_admin", None):
        return admin.tenant if admin.is_restricted else None
    consumer = getattr(request.state, "outbox_consumer", None)
    return consumer.tenant if consumer else ""


def announced_size(request: Request) -> int:
    length = request.headers.get("content-length", "")
    return int(length[:20]) if length.isdecimal() else 0


async def _receive(
    request: Request, limit: int, advice: str, write: Callable[[bytes], None]
) -> int:
    """Stop at the limit, whether or not the size was announced."""
    size = announced_size(request)
    if size <= limit:
        size = 0
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > limit:
                        break
                    write(chunk)
        except TimeoutError:
            detail = f"the body took over the limit of {BODY_TIMEOUT:g} s to arrive"
            raise HTTPException(408, detail, {"connection": "close"}) from None
        except ClientDisconnect:
            raise InvalidInput("the connection closed before the body was complete") from None
    if size > limit:
        raise TooLarge(f"the body is over the limit of {limit:,} bytes: {advice}")
    # With the header Upgrade, Uvicorn's parser drops the body, and no options would mean defaults.
    is_chunked_upgrade = all(name in request.headers for name in ("upgrade", "transfer-encoding"))
    if size < announced_size(request) or (is_chunked_upgrade and not size):
        detail = "the body did not arrive: send it with HTTP/1.1, and without the header Upgrade"
        raise HTTPException(400, detail, {"connection": "close"})
    return size
