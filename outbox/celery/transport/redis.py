"""Kombu's Redis transport, made to outlive restarts, to bound tick queues and to fetch in bulk."""

import socket
from contextlib import suppress
from functools import cached_property
from typing import Any

import redis
from kombu.transport import redis as base
from kombu.utils.json import dumps, loads

_FETCH = 200


class Channel(base.Channel):  # type: ignore[misc]
    from_transport_options = (*base.Channel.from_transport_options, "max_waiting_ticks")
    _in_poll: Any  # the connection on which a BRPOP is open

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
        with self.conn_or_acquire() as client, client.pipeline(transaction=False) as pipeline:
            pipeline.lpush(queue, dumps(message)).ltrim(queue, 0, self.max_waiting_ticks - 1)
            pipeline.execute()

    def _brpop_read(self, **options: Any) -> Any:
        """After one delivery message, take those behind it in a single round trip."""
        result = super()._brpop_read(**options)
        # The queue that was just served has been rotated to the end.
        queue = self._queue_cycle.items[-1] if self._queue_cycle.items else ""
        room = self.qos.can_consume_max_estimate()
        if queue.endswith(".deliver") and room != 0 and not self._closing:
            for item in self._fetcher.rpop(queue, min(room or _FETCH, _FETCH)) or ():
                self.connection._deliver(loads(item), queue)
        return result

    def basic_cancel(self, consumer_tag: str) -> Any:
        result = super().basic_cancel(consumer_tag)
        if self._in_poll and not self.active_queues:
            with suppress(redis.RedisError, OSError):  # then recovery sends the message again
                self._end_fetch()
        return result

    def _end_fetch(self) -> None:
        """End the open BRPOP, which would take a message and hold it while the worker drains."""
        connection, self._in_poll = self._in_poll, None
        try:
            # Redis ends the command when it reads this, and what it had answered still arrives.
            if connection._sock is not None:
                socket.socket.shutdown(connection._sock, socket.SHUT_WR)
                if taken := connection.read_response():
                    self._fetcher.rpush(*taken)
        finally:
            connection.disconnect()

    @cached_property
    def _fetcher(self) -> Any:
        return self._create_client()


class Transport(base.Transport):  # type: ignore[misc]
    Channel = Channel
