"""Sends one event to one Celery or kombu endpoint, once."""

import asyncio
import re
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from outbox.endpoints.broker.link import Link
from outbox.endpoints.broker.messages import build_message
from outbox.endpoints.cache import EndpointCache
from outbox.endpoints.redaction import Redactor, query_values
from outbox.endpoints.targets import Broker, open_target, read_broker
from outbox.endpoints.webhook.replies import is_our_shortage, unopened
from outbox.errors import TooLarge
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings

THREADS = 32
LINKS_PER_ENDPOINT = 4  # so a frozen broker holds only a few of the threads
IDLE_SECONDS = 20.0


class _Lane:
    """One endpoint's links. A link that is not in `free` belongs to a thread."""

    def __init__(self, broker: Broker, settings: Settings) -> None:
        self.broker = broker
        self.redact = Redactor(_credentials(broker))
        self.free: asyncio.LifoQueue[Link] = asyncio.LifoQueue()
        for _ in range(LINKS_PER_ENDPOINT):
            self.free.put_nowait(Link(broker, settings))


class BrokerSender:
    """Make it and use it inside one running event loop."""

    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._timeout = settings.request_timeout
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(THREADS, "outbox-broker")
        self._lanes = EndpointCache(lambda e: _Lane(read_broker(open_target(e, box)), settings))
        self._last_used: dict[Link, float] = {}  # of links that are free and may be connected
        self._sweep = self._loop.call_later(IDLE_SECONDS, self._retire_idle)
        self._closed = False

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        """Raises only CancelledError."""
        try:
            lane = self._lanes.get(endpoint)
        except Exception as error:
            return unopened(error)
        work: Future[bool] | None = None
        timeout = asyncio.timeout(self._timeout)
        try:
            message = build_message(endpoint.id, lane.broker, event)
            async with timeout:
                work = self._start(lane, await lane.free.get(), message)
                routed = await asyncio.wrap_future(work)
        except TooLarge as error:
            return Reply(Outcome.REJECTED, "the broker cannot carry this event", str(error))
        except Exception as error:
            if not timeout.expired():
                return _failure(error, lane.redact)
            if work is None or work.cancel():
                return Reply(Outcome.UNAVAILABLE, "no connection to the broker came free")
            return Reply(Outcome.FAILED, f"timed out after {self._timeout:g}s")
        if routed:
            return Reply(Outcome.SUCCEEDED, "published")
        if lane.broker.task:
            return Reply(Outcome.FAILED, "the queue does not exist", "start a worker for it")
        return Reply(Outcome.DECLINED, "no queue is bound for the routing key")

    async def close(self) -> None:
        self._closed = True
        self._sweep.cancel()
        links, self._last_used = self._last_used, {}
        closing = [self._loop.run_in_executor(self._threads, link.close) for link in links]
        self._threads.shutdown(wait=False)
        if closing:
            await asyncio.wait(closing, timeout=self._timeout)

    def _start(self, lane: _Lane, link: Link, message: dict[str, Any]) -> Future[bool]:
        self._last_used.pop(link, None)
        work = self._threads.submit(link.publish, message)
        # The thread gives the link back, not `send`, which may have given up on it earlier.
        work.add_done_callback(partial(self._finished, lane, link))
        return work

    def _finished(self, lane: _Lane, link: Link, work: Future[bool]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._give_back, lane, link)

    def _give_back(self, lane: _Lane, link: Link) -> None:
        if self._closed:
            link.close(politely=False)
        else:
            self._last_used[link] = self._loop.time()
            lane.free.put_nowait(link)

    def _retire_idle(self) -> None:
        """Brokers and firewalls drop idle connections, and a changed endpoint leaves its own."""
        cutoff = self._loop.time() - IDLE_SECONDS
        for link in [link for link, used in self._last_used.items() if used <= cutoff]:
            del self._last_used[link]
            self._threads.submit(link.detach().close)
        self._sweep = self._loop.call_later(IDLE_SECONDS, self._retire_idle)


def _failure(error: Exception, redact: Redactor) -> Reply:
    detail = redact(f"{type(error).__name__}: {error}")
    if isinstance(error, ImportError):
        return Reply(Outcome.UNAVAILABLE, "the broker's client library is not installed", detail)
    if is_our_shortage(error) or is_our_shortage(error.__context__):
        return Reply(Outcome.UNAVAILABLE, "the worker is out of open files or memory", detail)
    return Reply(Outcome.FAILED, "the broker did not take the message", detail)


def _credentials(broker: Broker) -> list[str]:
    found = [broker.url, *query_values(broker.url.partition("?")[2])]
    for url in broker.url.split(";"):
        password = url.partition("://")[2].rpartition("@")[0].partition(":")[2]
        # A password with a bare "/" is misread as a port, and the error quotes that piece.
        found += [password, *re.split("[/?#@:]", password)]
    return found + [text for text in broker.transport_options.values() if isinstance(text, str)]
