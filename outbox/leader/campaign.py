"""Competing in the background: run the action while leading, and compete again when that ends."""

import asyncio
import contextvars
import logging
import random
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from outbox.leader import asynchronous
from outbox.leader.candidacy import Candidacy
from outbox.leader.lease import Lease
from outbox.leader.options import ElectionOptions
from outbox.leader.outcomes import BackendError, LeaseLost
from outbox.leader.term import Term
from outbox.threads import start_thread

log = logging.getLogger("outbox.leader")


class Campaign:
    """The state of a running campaign, as for a health route. Reading it does no I/O."""

    def __init__(self) -> None:
        self._term: Term | None = None
        self._error: BaseException | None = None

    @property
    def lease(self) -> Lease | None:
        """The lease that this node holds, or None if it does not lead now."""
        lease = self._term.lease if self._term else None
        return lease if lease and not lease.lost else None

    @property
    def leading(self) -> bool:
        return self.lease is not None

    @property
    def error(self) -> BaseException | None:
        """What the backend or the action raised in the latest try, or None if nothing did."""
        return self._error


class CampaignRunner:
    """Runs one campaign, on a thread or on an asyncio task."""

    def __init__(self, options: ElectionOptions) -> None:
        # The campaign does the waiting itself, so that it sees each error and can stop at once.
        self._options = replace(options, wait_time=0)
        self._state = Campaign()
        self._stopping = threading.Event()
        self._pause_seconds = options.retry_interval

    @contextmanager
    def on_thread(self, action: Callable[[], object]) -> Iterator[Campaign]:
        run = contextvars.copy_context().run
        thread = start_thread("outbox-campaign", run, self._compete, action)
        try:
            yield self._state
        finally:
            self._stopping.set()
            if term := self._state._term:
                term.resign()
            thread.join(self._options.lease_time)
            if thread.is_alive():
                log.warning(
                    "still waiting for the campaign for %r to end: "
                    "its action must return when current_lease().lost is true",
                    self._options.name,
                )
                thread.join()

    @asynccontextmanager
    async def on_task(self, action: Callable[[], Awaitable[object]]) -> AsyncIterator[Campaign]:
        task = asyncio.create_task(self._compete_async(action), name="outbox-campaign")
        try:
            yield self._state
        finally:
            self._stopping.set()
            task.cancel()
            await asyncio.wait([task])

    def _compete(self, action: Callable[[], object]) -> None:
        while not self._stopping.is_set():
            try:
                with (term := Term(self._options)).leading() as lease:
                    self._state._term, self._state._error = term, None
                    # `on_thread` sets the flag and then looks for a term, so one sees the other.
                    if lease and not self._stopping.is_set():
                        self._act(action)
            except BaseException as error:  # Even SystemExit would end only this thread.
                self._note_failure(error)
            else:
                self._pause_seconds = self._options.retry_interval
            self._stopping.wait(self._pause())
        if self._options.policy:
            Candidacy(self._options).try_withdraw()

    def _act(self, action: Callable[[], object]) -> None:
        try:
            action()
        except LeaseLost:
            if not self._stopping.is_set():
                raise

    async def _compete_async(self, action: Callable[[], Awaitable[object]]) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            while not self._stopping.is_set():
                try:
                    # An action may leave a cancellation on its task, so each try has its own.
                    if exited := await asyncio.create_task(self._try_async(action)):
                        raise exited
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    if isinstance(error, asyncio.CancelledError) and task.cancelling():
                        raise
                    self._note_failure(error)
                else:
                    self._pause_seconds = self._options.retry_interval
                if not self._stopping.is_set():
                    await asyncio.sleep(self._pause())
        finally:
            if self._options.policy:
                await asynchronous.finish_in_thread(Candidacy(self._options).try_withdraw)

    async def _try_async(self, action: Callable[[], Awaitable[object]]) -> SystemExit | None:
        """Compete once. A SystemExit is returned, since one that leaves a task stops the loop."""
        try:
            async with asynchronous.leading(term := Term(self._options)) as lease:
                self._state._term, self._state._error = term, None
                if lease:
                    await action()
        except SystemExit as error:
            return error
        return None

    def _note_failure(self, error: BaseException) -> None:
        """Log the error. An action that keeps failing waits longer, so that other nodes win."""
        outage_is_known = isinstance(self._state._error, BackendError)
        self._state._error, name = error, self._options.name
        if isinstance(error, BackendError):
            level = logging.DEBUG if outage_is_known else logging.WARNING
            log.log(level, "%s; the campaign for %r keeps trying", error, name)
        elif not isinstance(error, LeaseLost):  # The loss has been logged already.
            log.error("the campaign for %r failed, and will try again", name, exc_info=error)
            longest = max(self._options.lease_time, self._options.retry_interval)
            self._pause_seconds = min(2 * self._pause_seconds, longest)

    def _pause(self) -> float:
        return self._pause_seconds * random.uniform(0.5, 1)
