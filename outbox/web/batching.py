"""Lets the requests that arrive during one call to MongoDB share the next one."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from outbox.web.slots import RequestSlots

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_GROUP = 100
# A call that takes longer, as when it meets a locked document, stops holding up the next.
_OVERLAP_AFTER = 0.05


class Batcher(Generic[Item, Result]):
    """A lone request waits for nothing. No result is reused, so none can be out of date."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Result]], slots: RequestSlots) -> None:
        self._work = work
        self._slots = slots
        self._waiting: dict[Hashable, list[tuple[Item, asyncio.Future[Result]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def submit(self, item: Item, key: Hashable = None, sender: str | None = None) -> Result:
        """Only items with an equal `key` share a call, its failure, and its sender's slots."""
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if key not in self._waiting:
            self._waiting[key] = []
            self._keep(asyncio.create_task(self._drain(key, sender)))
        self._waiting[key].append((item, result))
        return await result

    async def _drain(self, key: Hashable, sender: str | None) -> None:
        waiting = self._waiting[key]
        try:
            while group := waiting[:MAX_GROUP]:
                del waiting[:MAX_GROUP]
                call = self._keep(asyncio.create_task(self._call(group, sender)))
                await asyncio.wait([call], timeout=_OVERLAP_AFTER)
        finally:
            del self._waiting[key]

    async def _call(
        self, group: list[tuple[Item, asyncio.Future[Result]]], sender: str | None
    ) -> None:
        try:
            results = await self._slots.run_for(sender, self._work, [item for item, _ in group])
        except Exception as error:
            for _, future in group:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(group, results, strict=True):
                if not future.done():
                    future.set_result(result)

    def _keep(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        """The event loop holds only weak references to tasks."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
