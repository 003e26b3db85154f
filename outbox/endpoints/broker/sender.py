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
from outbox.endpoints.broker.spec import Broker, read_broker
from outbox.endpoints.cache import EndpointCache
from outbox.endpoints.faults import NO_LIBRARY, is_our_shortage, missing_library, unopened
from outbox.endpoints.kinds import open_target
from outbox.endpoints.redaction import Redactor, query_values
from outbox.errors import TooLarge
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings

THREADS = 32
LINKS_PER_ENDPOINT = 4  # so a frozen broker holds only a few of the threads
IDLE_SECONDS = 20.0
# For each transport, its client's module and what installs that. Some fail obscurely without it.
_LIBRARIES = {
    "azureservicebus": ("azure.servicebus", "kombu[azureservicebus]"),
    "azurestoragequeues": ("azure.storage.queue", "kombu[azurestoragequeues]"),
    "confluentkafka": ("confluent_kafka", "kombu[confluentkafka]"),
    "consul": ("consul", "kombu[consul]"),
    "etcd": ("etcd", "python-etcd"),
    "gcpubsub": ("google.cloud.pubsub_v1", "kombu[gcpubsub]"),
    "kafka": ("confluent_kafka", "kombu[confluentkafka]"),
    "pgmq": ("pgmq", "kombu[pgmq]"),
    "pyro": ("Pyro4", "kombu[pyro]"),
    "qpid": ("qpid", "kombu[qpid]"),
    "slmq": ("softlayer_messaging", "kombu[slmq]"),
    "sqla": ("sqlalchemy", "kombu[sqlalchemy]"),
    "sqlalchemy": ("sqlalchemy", "kombu[sqlalchemy]"),
    "sqs": ("boto3", "kombu[sqs]"),
    "zookeeper": ("kazoo", "kombu[zookeeper]"),
}


class _LinkPool:
    """One endpoint's links. A link that is not in `free` belongs to a thread."""

    def __init__(self, broker: Broker, settings: Settings, timeout: float | None) -> None:
        self.broker = broker
        self.library = _LIBRARIES.get(re.split("[+:]", broker.url)[0].lower())  # until it is found
        self.redact = Redactor(_credentials(broker))
        self.free: asyncio.LifoQueue[Link] = asyncio.LifoQueue()
        for _ in range(LINKS_PER_ENDPOINT):
            self.free.put_nowait(Link(broker, settings, timeout))


class BrokerSender:
    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._timeout = settings.request_timeout
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(THREADS, "outbox-broker")
        self._pools = EndpointCache(
            lambda e: _LinkPool(read_broker(open_target(e, box)), settings, e.timeout)
        )
        self._last_used: dict[Link, float] = {}  # of links that are free and may be connected
        self._sweep = self._loop.call_later(IDLE_SECONDS, self._retire_idle)
        self._closed = False

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        try:
            pool = self._pools.get(endpoint)
        except Exception as error:
            return unopened(error)
        if pool.library and (missing := missing_library(*pool.library)):
            return missing
        pool.library = None
        work: Future[bool] | None = None
        seconds = endpoint.timeout or self._timeout
        timeout = asyncio.timeout(seconds)
        try:
            message = build_message(endpoint.id, pool.broker, event)
            async with timeout:
                work = self._start(pool, await pool.free.get(), message)
                routed = await asyncio.wrap_future(work)
        except TooLarge as error:
            return Reply(Outcome.REJECTED, "the broker cannot carry this event", str(error))
        except Exception as error:
            if not timeout.expired():
                return _failure(error, pool.redact)
            if work is None or work.cancel():
                return Reply(Outcome.UNAVAILABLE, "no connection to the broker came free")
            return Reply(Outcome.FAILED, f"timed out after {seconds:g}s")
        if routed:
            return Reply(Outcome.SUCCEEDED, "published")
        if pool.broker.task:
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

    def _start(self, pool: _LinkPool, link: Link, message: dict[str, Any]) -> Future[bool]:
        self._last_used.pop(link, None)
        work = self._threads.submit(link.publish, message)
        # The thread gives the link back, not `send`, which may have given up on it earlier.
        work.add_done_callback(partial(self._finished, pool, link))
        return work

    def _finished(self, pool: _LinkPool, link: Link, work: Future[bool]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._give_back, pool, link)

    def _give_back(self, pool: _LinkPool, link: Link) -> None:
        if self._closed:
            link.close(politely=False)
        else:
            self._last_used[link] = self._loop.time()
            pool.free.put_nowait(link)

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
        return Reply(Outcome.UNAVAILABLE, NO_LIBRARY, detail)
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
