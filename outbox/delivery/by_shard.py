"""Writing a batch shard by shard, so that one shard that is down does not hold up the others."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from outbox.model.delivery import Claim
from outbox.model.job import Job
from outbox.store.shards import Shards

T = TypeVar("T", Claim, Job)

_PATIENCE_SECONDS = 1.0


class ByShard:
    """`persist` makes a call to MongoDB on a thread, and repeats it until it succeeds."""

    def __init__(self, shards: Shards, persist: Callable[[Any], Awaitable[Any]]) -> None:
        self._shards, self._persist = shards, persist
        self._is_cluster: bool | None = None
        self._under_way: dict[asyncio.Task[None], set[str]] = {}

    def is_waiting(self, job: Job) -> bool:
        return any(job.run.delivery_id in ids for ids in self._under_way.values())

    async def run(
        self, step: Callable[[list[T]], Coroutine[Any, Any, None]], all_: list[T]
    ) -> None:
        """Call `step` with each shard's part. A call that takes long ends in the background."""
        if self._is_cluster is None:
            self._is_cluster = await self._persist(lambda: self._shards.is_cluster)
        if not self._is_cluster:
            await step(all_)
            return
        names = [(one.claim if isinstance(one, Job) else one).delivery_id for one in all_]
        for part in await self._persist(partial(self._shards.delivery_reads, "_id", names)):
            ids = set(part["_id"]["$in"])
            own = [one for one, name in zip(all_, names, strict=True) if name in ids]
            self._under_way[task := asyncio.create_task(step(own))] = ids
            task.add_done_callback(self._under_way.pop)
            await asyncio.wait([task], timeout=_PATIENCE_SECONDS)
