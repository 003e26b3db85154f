"""Kombu's Redis transport, made to outlive restarts, to bound tick queues and to work in bulk."""

import base64
import os
import selectors
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import redis
from kombu.transport import redis as base
from kombu.utils.json import dumps
from pydantic_core import from_json, to_json

_MAX_FETCH = 200


class Channel(base.Channel):  # type: ignore[misc]
    from_transport_options = (*base.Channel.from_transport_options, "max_waiting_ticks")
    _in_poll: Any  # the connection on which a BRPOP is open
    _fetch_began = 0.0

    def check_alive(self) -> None:
        """Raise if the open BRPOP is overdue. Redis answers each one within a second."""
        overdue = time.monotonic() - self._fetch_began > 1 + (self.socket_timeout or 0)
        if self._in_poll and overdue and not _has_answer(self._in_poll._sock):
            self._in_poll.disconnect()
            raise redis.TimeoutError("Redis has gone silent")

    def put_many(self, queue: str, messages: Iterable[tuple[dict[str, str], bytes]]) -> None:
        """Publish JSON bodies, each with its headers, in one command and in kombu's envelope."""
        route = {"exchange": "", "routing_key": queue}
        shared = {"delivery_mode": 1, "delivery_info": route, "body_encoding": "base64"}
        batch = os.urandom(12).hex()
        envelopes = (
            {
                "body": base64.b64encode(body),
                "content-type": "application/json",
                "content-encoding": "utf-8",
                "headers": headers,
                "properties": shared | {"delivery_tag": f"{batch}-{number}"},
            }
            for number, (headers, body) in enumerate(messages)
        )
        self._plain_client.lpush(self.global_keyprefix + queue, *map(to_json, envelopes))

    def maybe_refresh_binding_expiry(self) -> None:
        """Kombu 5.7 calls this on a timer, and would log a traceback each time that it fails."""
        with suppress(redis.ResponseError):  # Redis is full or read-only, which a publish reports.
            super().maybe_refresh_binding_expiry()

    def _connparams(self, asynchronous: bool = False) -> Any:
        # After a lost connection kombu restores unacked messages through the collected one. The
        # AttributeError that this raises would end the worker; a connection error does not.
        if self.connection is None or self.connection.client is None:
            raise redis.ConnectionError("the connection to Redis is closed")
        return super()._connparams(asynchronous)

    def _put(self, queue: str, message: Any, **kwargs: Any) -> None:
        if not (queue.startswith("outbox.") and queue.endswith((".poll", ".recover"))):
            super()._put(queue, message, **kwargs)
            return
        key = self.global_keyprefix + queue
        with self._plain_client.pipeline(transaction=False) as pipeline:
            pipeline.lpush(key, dumps(message))
            pipeline.ltrim(key, 0, self.max_waiting_ticks - 1)
            pipeline.execute()

    def _brpop_start(self, *args: Any, **kwargs: Any) -> None:
        self._fetch_began = time.monotonic()
        super()._brpop_start(*args, **kwargs)

    def _brpop_read(self, **options: Any) -> Any:
        """After one delivery message, take those behind it in a single round trip."""
        result = super()._brpop_read(**options)
        # The queue that was just served has been rotated to the end.
        queue = self._queue_cycle.items[-1] if self._queue_cycle.items else ""
        room = self.qos.can_consume_max_estimate()
        if queue.endswith(".deliver") and room != 0 and not self._closing:
            key = self.global_keyprefix + queue
            items: Any = self._plain_client.rpop(key, min(room or _MAX_FETCH, _MAX_FETCH)) or []
            for position, item in enumerate(items):
                if queue not in self.active_queues:  # the last message made the worker cancel it
                    self._plain_client.rpush(key, *reversed(items[position:]))
                    break
                self.connection._deliver(from_json(item), queue)
        return result

    def basic_cancel(self, consumer_tag: str) -> Any:
        queues = len(self.active_queues)
        result = super().basic_cancel(consumer_tag)
        if self._in_poll and len(self.active_queues) < queues:
            with suppress(redis.RedisError, OSError):  # then recovery sends the message again
                self._end_fetch()
        return result

    def _end_fetch(self) -> None:
        """Wait out the open BRPOP, for a second at most, and put back the message that it takes.

        Closing the connection would be quicker, but Redis would then drop an unsent answer.
        """
        connection, self._in_poll = self._in_poll, None
        try:
            if connection._sock is not None and (taken := connection.read_response()):
                self._plain_client.rpush(*taken)
        finally:
            connection.disconnect()

    @cached_property
    def _plain_client(self) -> redis.Redis:
        """Kombu's own client adds `global_keyprefix` to some commands, and not to others."""
        return redis.Redis(connection_pool=self.pool)


class SentinelChannel(Channel, base.SentinelChannel):  # type: ignore[misc]
    from_transport_options = (*base.SentinelChannel.from_transport_options, "max_waiting_ticks")


class Transport(base.Transport):  # type: ignore[misc]
    Channel = Channel


class SentinelTransport(base.SentinelTransport):  # type: ignore[misc]
    Channel = SentinelChannel


def _has_answer(connection: socket.socket | None) -> bool:
    """redis-py's `can_read` would buffer the answer, and Celery's loop would never wake for it."""
    if connection is None:
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))
