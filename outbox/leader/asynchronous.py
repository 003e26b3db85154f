"""The asyncio form: backend calls go to a thread, and a lost lease cancels the action."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from outbox.leader.contest import Contest
from outbox.leader.lease import LONGEST_SLEEP, Lease
from outbox.leader.results import T
from outbox.leader.term import Term


@asynccontextmanager
async def in_office(contest: Contest) -> AsyncIterator[Term | None]:
    try:
        while (pause := await _to_the_end(contest.step)) is not None:
            await asyncio.sleep(pause)
        if contest.term is None:
            yield None
            return
        with contest.term.acting() as lease:
            async with _cancelled_on_loss(lease):
                yield contest.term
    finally:
        if contest.term:
            await _to_the_end(contest.close)


async def _to_the_end(call: Callable[[], T]) -> T:
    """Run in a thread, and hold back a cancellation until the call is over.

    A thread cannot be stopped. Abandoned, it could win a lease that nobody would release.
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
            future.exception()  # Marks it as seen: the cancellation is what the caller gets.
        raise cancellation
    return future.result()


@asynccontextmanager
async def _cancelled_on_loss(lease: Lease) -> AsyncIterator[None]:
    # `asyncio.timeout` already tells its own cancellation from one that came from outside.
    loop = asyncio.get_running_loop()
    scope = asyncio.timeout(None)
    timer: asyncio.Handle | None = None

    def look() -> None:
        nonlocal timer
        if timer is None:
            return
        timer.cancel()
        if remaining := lease.remaining:
            timer = loop.call_later(min(remaining, LONGEST_SLEEP), look)
        else:
            timer = None
            scope.reschedule(loop.time())

    def wake() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(look)

    try:
        async with scope:
            timer = loop.call_soon(look)
            lease._on_end(wake)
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
