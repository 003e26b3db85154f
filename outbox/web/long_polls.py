"""Lets pull consumers wait for messages without holding a thread or a request's slot."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from starlette.requests import Request

from outbox.errors import RateLimited
from outbox.manage.consumer import POLL_SECONDS, Consumer
from outbox.model.message import ReceivedMessage
from outbox.store import Store
from outbox.store.deliveries.rows import endpoint_of
from outbox.web.batching import Batcher
from outbox.web.slots import RequestSlots

MAX_WAITING = 1000
MAX_WAITING_FOR_A_TENANT = 200
_TAKING_AT_ONCE = 8  # The other slots stay free for other requests.
# Without a due delivery, an expired claim or a revoked secret is noticed within this interval.
_RECEIVE_INTERVAL_SECONDS = 1.0
_HELD_PAUSE_SECONDS = 0.2  # A cap, a rate or a pause keeps back what is due.

Take = Callable[[], list[ReceivedMessage]]


class LongPolls:
    """Only the first consumer that waits at an endpoint polls. All endpoints share one query."""

    def __init__(self, store: Store, slots: RequestSlots, patience: float) -> None:
        self._store, self._slots = store, slots
        self._taking = RequestSlots(_TAKING_AT_ONCE, patience)
        self._has_due = Batcher(self._which_have_due, slots)
        self._waiting_by_tenant: Counter[str] = Counter()
        self._turn_to_poll = WeakValueDictionary[str, asyncio.Lock]()  # The key is an endpoint id.
        self._turn_to_take = WeakValueDictionary[str, RequestSlots]()
        self._patience = patience
        self.is_stopping: Callable[[], bool] = lambda: False

    async def wait(
        self, request: Request, consumer: Consumer, take: Take, seconds: float
    ) -> list[ReceivedMessage]:
        deadline, tenant = time.monotonic() + seconds, consumer.tenant
        if (messages := await self._take(consumer, take)) or not seconds:
            return messages
        waiting = self._waiting_by_tenant
        if waiting.total() >= MAX_WAITING or waiting[tenant] >= MAX_WAITING_FOR_A_TENANT:
            raise RateLimited(
                f"a server lets {MAX_WAITING:,} consumers wait, and {MAX_WAITING_FOR_A_TENANT} "
                "of one tenant: use fewer, or try again",
                retry_after=1,
            )
        turn = self._turn_to_poll.setdefault(consumer.endpoint_id, asyncio.Lock())
        waiting[tenant] += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()) as timeout, turn:
                    timeout.reschedule(None)  # To cancel a take would hide its messages.
                    messages = await self._poll(request, consumer, take, deadline)
            return messages
        finally:
            self._waiting_by_tenant -= Counter([tenant])

    async def _poll(
        self, request: Request, consumer: Consumer, take: Take, deadline: float
    ) -> list[ReceivedMessage]:
        take_at = time.monotonic() + _RECEIVE_INTERVAL_SECONDS
        while time.monotonic() < deadline:
            is_due = await self._has_due.submit(consumer.endpoint_id)
            if self.is_stopping() or await request.is_disconnected():
                break
            if is_due or time.monotonic() >= take_at:
                if messages := await self._take(consumer, take):
                    return messages
                take_at = time.monotonic() + _RECEIVE_INTERVAL_SECONDS
            # All consumers wake at the same moments, to share their query.
            await asyncio.sleep(
                POLL_SECONDS - time.monotonic() % POLL_SECONDS + is_due * _HELD_PAUSE_SECONDS
            )
        return []

    async def _take(self, consumer: Consumer, take: Take) -> list[ReceivedMessage]:
        """An endpoint's consumers take turns, since they would reach for the same deliveries."""
        turn = self._turn_to_take.setdefault(consumer.endpoint_id, RequestSlots(1, self._patience))
        async with turn.take(), self._taking.share_of(consumer.tenant), self._taking.take():
            return await self._slots.run(take)

    def _which_have_due(self, ids: list[str]) -> list[bool]:
        lanes = self._store.delivery_queries.due_lanes(self._store.clock.now(), set(ids))
        due = {endpoint_of(lane) for lane in lanes}
        return [id_ in due for id_ in ids]
