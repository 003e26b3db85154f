"""Broker connections on which every call is bounded in time, and the queues.

The brokers of a failover list may share nothing, so a message arrives only if its publisher and
its consumer choose alike. Hence every process uses the first broker that works, and goes back to
an earlier one when that works again. Kombu's own failover leaves each connection where it lands.
"""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import kombu
from amqp.exceptions import ChannelError
from kombu import Producer, Queue

from outbox.celery.transport.options import (
    MAX_WAITING_TICKS,
    broker_urls,
    connection_arguments,
    label,
)
from outbox.settings import Settings
from outbox.threads import start_thread

_PROBE_SECONDS = 2.0
# By URL, on the monotonic clock. A silent broker must not cost each new connection a timeout.
_failed_at: dict[str, float] = {}


class Connection(kombu.Connection):  # type: ignore[misc]
    """The connection uses our Redis transport under the usual scheme, which Flower reads."""

    # Celery then limits the prefetch for each consumer. Quorum queues refuse a global limit.
    qos_semantics_matches_spec = True
    _preferred_works = False
    _probe_after = float("inf")

    def get_transport_cls(self) -> Any:
        if self.transport_cls not in ("redis", "rediss", "sentinel"):
            return super().get_transport_cls()
        from outbox.celery.transport.redis import SentinelTransport, Transport

        return SentinelTransport if self.transport_cls == "sentinel" else Transport

    def ensure(self, *args: Any, **policy: Any) -> Any:
        """Celery would retry a heartbeat for ever, on the thread that must notice the outage."""
        if self.transport_options.get("max_retries") == 0:
            # Redis opens a new socket for the next command anyway, and RabbitMQ's client does not.
            policy["max_retries"] = 0 if self.transport.driver_type == "redis" else 1
        return super().ensure(*args, **policy)

    def info(self) -> Any:
        """`celery inspect stats` and Flower show this, and Celery hides only the password."""
        alternates = [label(url) for url in self.alt]
        hidden = {"alternates": alternates, "transport_options": {}, "ssl": bool(self.ssl)}
        return super().info() | hidden

    def watch(self, settings: Settings, preferred: Sequence[str]) -> None:
        """Name the brokers that come before this one in the failover list."""
        self._settings, self._preferred = settings, preferred
        self._probe_after = time.monotonic() + _PROBE_SECONDS

    def should_fail_back(self) -> bool:
        """Whether a preferred broker works again. The probe runs on a thread: this never waits."""
        if time.monotonic() > self._probe_after:
            self._probe_after = float("inf")
            start_thread("outbox-broker-probe", self._probe)
        return self._preferred_works

    def _probe(self) -> None:
        self._preferred_works = any(_works(self._settings, url) for url in self._preferred)
        self._probe_after = time.monotonic() + _PROBE_SECONDS


def connect(settings: Settings, *, heartbeat: float | None = None, once: bool = True) -> Connection:
    """Return a connection to the first broker that works. It opens on first use.

    With `once` it makes a single try to open. If no broker works, it leads to the last one.
    """
    *earlier, url = urls = broker_urls(settings)
    for candidate in earlier:
        failed = time.monotonic() - _failed_at.get(candidate, float("-inf"))
        if failed > settings.broker_timeout and _works(settings, candidate):
            url = candidate
            break
    connection = Connection(**connection_arguments(settings, url, once=once), heartbeat=heartbeat)
    if preferred := urls[: urls.index(url)]:
        connection.watch(settings, preferred)
    return connection


class LazyProducer:
    """A producer for one thread at a time, which opens when needed and follows a failover."""

    def __init__(self, settings: Settings, open_producer: Callable[[], Any] | None = None) -> None:
        self._settings = settings
        self._open = open_producer or (lambda: Producer(connect(settings)))
        self._producer: Any = None

    @property
    def is_open(self) -> bool:
        return self._producer is not None

    def get(self) -> Any:
        connection = self._producer and self._producer.connection
        if isinstance(connection, Connection) and connection.should_fail_back():
            self.close()
        if self._producer is None:
            self._producer = self._open()
        return self._producer

    def publish(self, body: bytes, **options: Any) -> None:
        """Send JSON that no broker needs to keep through its restart."""
        timeout = self._settings.broker_timeout
        self.get().publish(
            body,
            content_type="application/json",
            content_encoding="utf-8",
            delivery_mode=1,
            timeout=timeout,
            confirm_timeout=timeout,
            **options,
        )

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            discard(producer.connection, self._settings)


@contextmanager
def opened(settings: Settings, url: str) -> Iterator[Connection]:
    connection = Connection(**connection_arguments(settings, url, once=True))
    try:
        yield connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
    finally:
        discard(connection, settings)


def round_trip(connection: Connection, settings: Settings) -> None:
    """Write a message to a queue of its own and read it back, or raise the transport's error."""
    channel, timeout = connection.default_channel, settings.broker_timeout
    name = f"outbox.{settings.environment}.check.{uuid.uuid4().hex}"
    # The queue expires by itself if this process dies, and RabbitMQ 4 refuses a transient one.
    channel.queue_declare(name, durable=True, auto_delete=False, arguments={"x-expires": 60_000})
    Producer(channel).publish(name, routing_key=name, timeout=timeout, confirm_timeout=timeout)
    message = channel.basic_get(name, no_ack=True)
    channel.queue_delete(name)
    if message is None:
        raise ChannelError("a message that it accepted was gone a moment later")


def broker_label(settings: Settings) -> str:
    """Return the broker's URL, or the whole failover list, without credentials or options."""
    return label(";".join(broker_urls(settings)))


def task_queue(settings: Settings, task: str) -> Queue:
    """The queue is on the default exchange, which needs no binding and so survives a wipe."""
    name = settings.queue_name(task)
    return Queue(
        name, routing_key=name, max_length=None if task.endswith("deliver") else MAX_WAITING_TICKS
    )


def queue_depth(connection: Connection, name: str) -> int:
    with connection.channel() as channel:
        try:
            return int(channel.queue_declare(name, passive=True).message_count)
        except ChannelError:  # no such queue, which on Redis is how an empty one looks
            return 0


def _works(settings: Settings, url: str) -> bool:
    try:
        with opened(settings, url) as connection:
            round_trip(connection, settings)
    except Exception:  # kombu's transports share no root error
        _failed_at[url] = time.monotonic()
        return False
    _failed_at.pop(url, None)
    return True


def discard(connection: Any, settings: Settings) -> None:
    """Drop a connection without waiting for a dead broker."""
    with suppress(Exception):
        connection.collect(socket_timeout=settings.broker_timeout)
