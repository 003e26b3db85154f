"""A bound on how many requests are worked on at once, and on how long the others wait."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TypeVar
from weakref import WeakValueDictionary

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

T = TypeVar("T")

# The limit is below the size of the thread pool, which leaves threads for the probes.
MAX_AT_ONCE = 32


class RequestSlots:
    """The slots keep requests from piling up while MongoDB is away and every thread is stuck."""

    def __init__(self, count: int, patience: float) -> None:
        self._free = asyncio.Semaphore(count)
        self._count, self._patience = count, patience
        self._shares = WeakValueDictionary[str, RequestSlots]()

    def share_of(self, sender: str | None) -> AbstractAsyncContextManager[None]:
        """Enter the share before `take`, so that one sender holds at most half of the slots."""
        if sender is None:
            return nullcontext()
        half = RequestSlots(max(1, self._count // 2), self._patience)
        return self._shares.setdefault(sender, half).take("you have too many requests under way")

    def is_free_for(self, sender: str | None) -> bool:
        """Whether the sender gets a slot without waiting, provided that it asks at once."""
        share = None if sender is None else self._shares.get(sender)
        return not self._free.locked() and not (share and share._free.locked())

    @asynccontextmanager
    async def take(self, why: str = "too many requests wait for MongoDB") -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._patience):
                await self._free.acquire()
        except TimeoutError:
            detail = f"{why}, and this one was not begun: try again"
            raise HTTPException(503, detail) from None
        try:
            yield
        finally:
            self._free.release()

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Take a slot, and call `work` on a thread."""
        async with self.take():
            return await run_in_threadpool(work, *arguments)

    async def run_for(self, sender: str | None, work: Callable[..., T], *arguments: object) -> T:
        """Do what `run` does, within the sender's share of the slots."""
        async with self.share_of(sender):
            return await self.run(work, *arguments)
