"""Broker connections on which every call is bounded in time, and the queues."""

import ssl
from contextlib import suppress
from typing import Any, Literal

import kombu
from amqp.exceptions import ChannelError
from kombu import Queue
from kombu.utils.url import parse_url

from outbox.errors import ConfigurationError
from outbox.settings import Settings

# Ticks that nobody takes replace each other, so they cannot pile up while workers are down.
MAX_WAITING_TICKS = 8


class Connection(kombu.Connection):  # type: ignore[misc]
    """The connection uses our Redis transport under the usual scheme, which Flower reads."""

    def get_transport_cls(self) -> Any:
        if self.transport_cls in ("redis", "rediss"):
            from outbox.celery.transport.redis import Transport

            return Transport
        return super().get_transport_cls()


def is_redis(settings: Settings) -> bool:
    return settings.broker_url.get_secret_value().startswith("redis")


def connection_options(settings: Settings) -> dict[str, Any]:
    """Keyword arguments for a kombu `Connection`."""
    url, timeout = settings.broker_url.get_secret_value(), settings.broker_timeout
    options: dict[str, Any] = {"connect_timeout": timeout, "ssl": False}
    parts = _parts(settings)
    if url.startswith("rediss"):
        options["ssl"] = parts.get("ssl") or {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    elif url.startswith("amqps"):
        options["ssl"] = {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": parts["hostname"]}
    if not is_redis(settings):
        timeouts = {"read_timeout": timeout, "write_timeout": timeout}
        return options | {"transport_options": {"confirm_publish": True, **timeouts}}
    return options | {
        "transport_options": {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "socket_keepalive": True,
            # Recovery sends a lost message again, so the broker need not track what it handed out.
            "ack_emulation": False,
            "priority_steps": [0],
            "max_waiting_ticks": MAX_WAITING_TICKS,
        },
    }


def connect(settings: Settings) -> Connection:
    """Return a connection that opens on first use, and tries only once."""
    options = connection_options(settings)
    options["transport_options"]["max_retries"] = 0
    return Connection(settings.broker_url.get_secret_value(), **options)


def discard(producer: Any, settings: Settings) -> None:
    """Drop the connection of a producer, if there is one, without waiting for a dead broker."""
    if producer is not None:
        with suppress(Exception):
            producer.connection.collect(socket_timeout=settings.broker_timeout)


def broker_label(settings: Settings) -> str:
    """The broker's URL without credentials or options."""
    parts = _parts(settings)
    port = f":{parts['port']}" if parts["port"] else ""
    return f"{parts['transport']}://{parts['hostname']}{port}/{parts['virtual_host'] or ''}"


def task_queue(settings: Settings, task: Literal["poll", "deliver", "recover"]) -> Queue:
    """The queue is on the default exchange, which needs no binding and so survives a wipe."""
    name = settings.queue_name(task)
    return Queue(
        name, routing_key=name, max_length=None if task == "deliver" else MAX_WAITING_TICKS
    )


def queue_depth(connection: Connection, name: str) -> int:
    with connection.channel() as channel:
        try:
            return int(channel.queue_declare(name, passive=True).message_count)
        except ChannelError:  # no such queue, which on Redis is how an empty one looks
            return 0


def _parts(settings: Settings) -> dict[str, Any]:
    try:
        return dict(parse_url(settings.broker_url.get_secret_value()))
    except ValueError:
        raise ConfigurationError(
            "OUTBOX_BROKER_URL cannot be read: check its host and port, and percent-encode the "
            "user name and password"
        ) from None
