"""One blocking connection to an endpoint's broker, used by one thread at a time."""

import re
import ssl
import time
from contextlib import suppress
from typing import Any

from kombu import Connection, Producer

from outbox.endpoints.broker.spec import Broker
from outbox.settings import Settings

IDLE_SECONDS = 20.0  # Brokers and firewalls drop idle connections, so we do that first.
_PERSISTENT = 2


class Link:
    """Connects on first use, and again after `close` or an error."""

    def __init__(self, broker: Broker, settings: Settings, timeout: float) -> None:
        self._broker = broker
        self._timeout = min(settings.broker_timeout, timeout)
        self._ca_file = str(settings.ca_file) if settings.ca_file else None
        self._connection: Any = None
        self._producer: Any = None
        self._returned = False
        self._used_at = 0.0

    def publish(self, message: dict[str, Any]) -> bool:
        """Whether a queue took the message. Never sends it twice."""
        if time.monotonic() - self._used_at > IDLE_SECONDS:
            self.close(politely=False)
        self._used_at = time.monotonic()
        try:
            if self._connection is None:
                self._connect()
            if not self._broker.is_amqp and not self._is_bound(message["routing_key"]):
                return False
            self._returned = False
            self._producer.publish(
                **message,
                exchange=self._broker.exchange,
                delivery_mode=_PERSISTENT,
                mandatory=True,
                timeout=self._timeout,
            )
        except BaseException:
            self.close(politely=False)
            raise
        # RabbitMQ returns an unroutable message before it confirms it.
        return not self._returned

    def close(self, *, politely: bool = True) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        with suppress(Exception):
            if politely or not self._broker.is_amqp:
                connection.release()
        with suppress(Exception):
            if self._broker.is_amqp:
                connection.collect()

    def _connect(self) -> None:
        broker, tls = self._broker, self._tls()
        connection = self._connection = Connection(
            # With `ssl=1` in the query, kombu would drop our options and not check the name.
            re.sub(r"(?<=[?&])ssl=[^&;]*", "", broker.url) if tls else broker.url,
            connect_timeout=self._timeout,
            ssl=tls,
            transport_options={**broker.transport_options, **self._required_options()},
        )
        # One try for each of the URLs that ";" separates.
        connection.ensure_connection(
            errback=self._forget_server_name,
            max_retries=max(len(connection.alt) - 1, 0),
            interval_start=0,
            interval_step=0,
            reraise_as_library_errors=False,
        )
        if broker.is_amqp:
            # Opening and closing a channel take no timeout of their own.
            connection.connection.sock.settimeout(self._timeout)
        channel = connection.default_channel
        # On AMQP nothing is declared: the consumer owns its queues and their arguments.
        if broker.is_amqp:
            channel.events["basic_return"].add(self._on_return)
        elif broker.exchange:
            channel.exchange_declare(broker.exchange, type=broker.exchange_type, durable=True)
        else:
            channel.queue_declare(broker.routing_key)
        self._producer = Producer(channel, auto_declare=False)

    def _forget_server_name(self, *_: object) -> None:
        """Kombu would check the next broker's certificate against the name of the first."""
        if self._broker.url.startswith("amqps://"):
            self._connection.ssl["server_hostname"] = None

    def _is_bound(self, routing_key: str) -> bool:
        """Kombu's emulated exchanges ignore `mandatory`, and drop what matches no binding."""
        exchange, channel = self._broker.exchange, self._producer.channel
        if not exchange:
            return True
        table = channel.get_table(exchange)
        return bool(channel.typeof(exchange).lookup(table, exchange, routing_key, None))

    def _on_return(self, *_: object) -> None:
        self._returned = True

    def _required_options(self) -> dict[str, Any]:
        seconds = self._timeout
        if self._broker.is_amqp:
            return {"confirm_publish": True}
        return {
            "socket_timeout": seconds,
            "socket_connect_timeout": seconds,
            "retry_on_timeout": False,
        }

    def _tls(self) -> dict[str, Any] | bool:
        """Left to itself, kombu does not check the name on an AMQP broker's certificate."""
        if self._broker.url.startswith("amqps://"):
            return {
                "cert_reqs": ssl.CERT_REQUIRED,
                "ca_certs": self._ca_file,
                "server_hostname": None,  # kombu fills it in
            }
        if self._broker.url.startswith("rediss://"):
            return {
                "ssl_cert_reqs": ssl.CERT_REQUIRED,
                "ssl_ca_certs": self._ca_file,
                "ssl_check_hostname": True,
            }
        return False
