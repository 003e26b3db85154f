"""The asyncio form: backend calls go to a thread, and a lost lease cancels the action."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from outbox.leader.lease import MAX_SLEEP_SECONDS, Lease
from outbox.leader.outcomes import T
from outbox.leader.term import Term


@asynccontextmanager
async def leading(term: Term) -> AsyncIterator[Lease | None]:
    try:
        while pause := await finish_in_thread(term.step):
            await asyncio.sleep(pause)
        if term.lease is None:
            yield None
            return
        with term.acting(term.lease):
            async with _cancelled_on_loss(term.lease):
                yield term.lease
    finally:
        if term.lease:
            await finish_in_thread(term.close)


async def finish_in_thread(call: Callable[[], T]) -> T:
    """Run in a thread, and hold back a cancellation until the call is over.

    A thread cannot be stopped. An abandoned one could win a lease that nobody would release.
    """
    future = asyncio.get_running_loop().run_in_executor(None, call)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        if not future.cancelled():
            future.exception()  # Reading the error keeps asyncio from logging it.
        raise cancellation
    return future.result()


@asynccontextmanager
async def _cancelled_on_loss(lease: Lease) -> AsyncIterator[None]:
    # `asyncio.timeout` already tells its own cancellation from one that came from outside.
    loop = asyncio.get_running_loop()
    scope = asyncio.timeout(None)
    timer: asyncio.Handle | None = None

    def check_lease() -> None:
        nonlocal timer
        if timer is None:
            return
        timer.cancel()
        if remaining := lease.remaining:
            timer = loop.call_later(min(remaining, MAX_SLEEP_SECONDS), check_lease)
        else:
            timer = None
            scope.reschedule(loop.time())

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(check_lease)

    try:
        async with scope:
            timer = loop.call_soon(check_lease)
            lease._ended.add_done_callback(wake)
            try:
                yield
            finally:
                if timer:
                    timer.cancel()
                timer = None
    except TimeoutError:
        if scope.expired():
            raise lease._loss() from None
        raise
