"""Reading a request's body within limits on its size, its time and the server's memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import IO
from weakref import WeakValueDictionary

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from outbox.errors import InvalidInput, TooLarge
from outbox.web.slots import RequestSlots

BODY_TIMEOUT = 60.0
SMALL_BODY = 64 * 1024

_HUGE_BODY = 2 * 1024 * 1024
_LARGE_AT_ONCE = 4


class LargeBodies:
    """A body that is not small waits in a temporary file until there is memory for it.

    So a slow upload holds no memory that others need, and small requests never wait for large.
    """

    def __init__(self) -> None:
        self._large = RequestSlots(_LARGE_AT_ONCE, BODY_TIMEOUT)
        self._huge = RequestSlots(1, BODY_TIMEOUT)
        self._shares = WeakValueDictionary[str, RequestSlots]()  # by the tenant of a token

    @asynccontextmanager
    async def receive(self, request: Request, limit: int, advice: str) -> AsyncIterator[IO[bytes]]:
        with SpooledTemporaryFile(SMALL_BODY) as file:
            size = await _receive(request, limit, advice, file)
            file.seek(0)
            async with AsyncExitStack() as held:
                for slots in self._slots_for(request, size):
                    await held.enter_async_context(slots.take())
                yield file

    def _slots_for(self, request: Request, size: int) -> list[RequestSlots]:
        """One tenant's tokens get half of the room, however long their requests take."""
        if size <= SMALL_BODY:
            return []
        shared = self._huge if size > _HUGE_BODY else self._large
        admin = getattr(request.state, "admin", None)
        if admin is None or not admin.is_restricted:
            return [shared]
        half = RequestSlots(_LARGE_AT_ONCE // 2, BODY_TIMEOUT)
        return [self._shares.setdefault(admin.tenant, half), shared]


def announced_size(request: Request) -> int:
    length = request.headers.get("content-length", "")
    return int(length[:20]) if length.isdecimal() else 0


async def _receive(request: Request, limit: int, advice: str, file: IO[bytes]) -> int:
    """Stop at the limit, whether or not the size was announced."""
    size = announced_size(request)
    if size <= limit:
        size = 0
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > limit:
                        break
                    file.write(chunk)
        except TimeoutError:
            detail = f"the body took over the limit of {BODY_TIMEOUT:g} s to arrive"
            raise HTTPException(408, detail, {"connection": "close"}) from None
        except ClientDisconnect:
            raise InvalidInput("the connection closed before the body was complete") from None
    if size > limit:
        raise TooLarge(f"the body is over the limit of {limit:,} bytes: {advice}")
    return size
