"""Sends one event to one Kafka topic, once."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

from confluent_kafka import KafkaError, KafkaException

from outbox.endpoints.faults import is_our_shortage, unopened
from outbox.endpoints.kafka.producer import TopicProducer, producer_config
from outbox.endpoints.kinds import open_target
from outbox.endpoints.redaction import Redactor
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.security import SecretBox
from outbox.settings import Settings

IDLE_SECONDS = 60.0
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


@dataclass
class _Connection:
    producer: TopicProducer
    redact: Redactor
    max_message_bytes: int
    max_batch_bytes: int
    sending: int = 0
    last_used: float = 0.0


class KafkaSender:
    def __init__(self, settings: Settings, box: SecretBox) -> None:
        self._settings = settings
        self._box = box
        self._loop = asyncio.get_running_loop()
        # The key is the endpoint's id and revision. An earlier revision's is closed when idle.
        self._connections: dict[tuple[str, int], _Connection] = {}
        self._sweep = self._loop.call_later(IDLE_SECONDS, self._close_idle)

    async def send(self, endpoint: Endpoint, event: Event, now: datetime) -> Reply:
        seconds = endpoint.timeout or self._settings.request_timeout
        try:
            connection = self._connection(endpoint, seconds)
        except Exception as error:
            return unopened(error)
        connection.sending += 1
        try:
            async with asyncio.timeout(seconds):
                await connection.producer.produce(event)
        except TimeoutError:
            cause = connection.redact(connection.producer.last_error)
            return Reply(Outcome.FAILED, f"timed out after {seconds:g}s", cause)
        except Exception as error:
            return _failure(error, connection, event)
        finally:
            connection.sending -= 1
            connection.last_used = self._loop.time()
        return Reply(Outcome.SUCCEEDED, "acknowledged")

    async def close(self) -> None:
        self._sweep.cancel()
        producers = [connection.producer for connection in self._connections.values()]
        self._connections.clear()
        for producer in producers:
            producer.close()
        if closing := [producer.closed for producer in producers]:
            await asyncio.wait(closing, timeout=self._settings.broker_timeout)

    def _connection(self, endpoint: Endpoint, seconds: float) -> _Connection:
        key = (endpoint.id, endpoint.revision)
        if key in self._connections and self._connections[key].producer.is_broken:
            self._connections.pop(key).producer.close()
        if key not in self._connections:
            target = open_target(endpoint, self._box).secret
            config = producer_config(target, seconds, self._settings.ca_file)
            options = target["producerOptions"].values()
            self._connections[key] = _Connection(
                TopicProducer(target["topic"], config),
                Redactor([target.get("password", ""), *(o for o in options if isinstance(o, str))]),
                int(config["message.max.bytes"]),
                int(config["batch.size"]),
            )
        return self._connections[key]

    def _close_idle(self) -> None:
        cutoff = self._loop.time() - IDLE_SECONDS
        for key, connection in list(self._connections.items()):
            if not connection.sending and connection.last_used <= cutoff:
                self._connections.pop(key).producer.close()
        self._sweep = self._loop.call_later(IDLE_SECONDS, self._close_idle)


def _failure(error: Exception, connection: _Connection, event: Event) -> Reply:
    if isinstance(error, BufferError) or is_our_shortage(error):
        return Reply(Outcome.UNAVAILABLE, "the worker has no room for another Kafka message")
    cause = error.args[0] if isinstance(error, KafkaException) else None
    if not isinstance(cause, KafkaError):
        detail = connection.redact(f"{type(error).__name__}: {error}")
        return Reply(Outcome.FAILED, "Kafka did not take the message", detail)
    if cause.code() in _TOO_LARGE:
        if len(event.body) < min(connection.max_batch_bytes, connection.max_message_bytes):
            advice = "raise the topic's max.message.bytes, or lower the producer option batch.size"
            return Reply(Outcome.DECLINED, "this message, or its batch, was too large", advice)
        return Reply(
            Outcome.REJECTED,
            "Kafka cannot carry this event",
            f"its {len(event.body):,} bytes and its headers are over the producer's limit, "
            f"message.max.bytes = {connection.max_message_bytes}, or the topic's "
            "max.message.bytes: raise the limit, then replay it",
        )
    detail = connection.redact(
        "; ".join(filter(None, [cause.str(), connection.producer.last_error]))
    )
    if cause.code() == KafkaError.INVALID_RECORD:  # A compacted topic, say, demands a key.
        return Reply(Outcome.DECLINED, "the topic refused this message", detail)
    return Reply(Outcome.FAILED, "Kafka did not take the message", detail)
