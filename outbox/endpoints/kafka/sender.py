"""Sends one event to one Kafka topic, once."""

import asyncio

from confluent_kafka import KafkaError, KafkaException

from outbox.endpoints.clients import Client, ClientSender
from outbox.endpoints.kafka.producer import TopicProducer, producer_config
from outbox.endpoints.kinds import Target
from outbox.endpoints.redaction import Redactor
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings

_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


class _Topic(Client):
    destination = "Kafka"

    def __init__(self, endpoint: Endpoint, target: Target, settings: Settings) -> None:
        super().__init__(endpoint, target, settings)
        self._config = producer_config(target.secret, self.timeout, settings.ca_file)
        self._producer = TopicProducer(target.secret["topic"], self._config)
        texts = [one for one in target.secret["producerOptions"].values() if isinstance(one, str)]
        self._redact = Redactor([target.secret.get("password", ""), *texts])

    async def send(self, event: Event) -> Reply:
        try:
            await asyncio.wait_for(self._producer.produce(event), self.timeout)
        except TimeoutError:
            return self.timed_out(self._redact(self._producer.last_error))
        return Reply(Outcome.SUCCEEDED, "acknowledged")

    def failure(self, error: Exception, event: Event) -> Reply:
        if isinstance(error, BufferError):
            return Reply(Outcome.UNAVAILABLE, "the worker has no room for another Kafka message")
        cause = error.args[0] if isinstance(error, KafkaException) else None
        if not isinstance(cause, KafkaError):
            detail = self._redact(f"{type(error).__name__}: {error}")
            return Reply(Outcome.FAILED, "Kafka did not take the message", detail)
        if cause.code() in _TOO_LARGE:
            return self._too_large(len(event.body))
        detail = self._redact("; ".join(filter(None, [cause.str(), self._producer.last_error])))
        if cause.code() == KafkaError.INVALID_RECORD:  # A compacted topic, say, demands a key.
            return Reply(Outcome.DECLINED, "the topic refused this message", detail)
        return Reply(Outcome.FAILED, "Kafka did not take the message", detail)

    async def close(self) -> None:
        await self._producer.close()

    def is_broken(self) -> bool:
        return self._producer.is_broken

    def _too_large(self, size: int) -> Reply:
        limit = int(self._config["message.max.bytes"])
        if size < min(int(self._config["batch.size"]), limit):
            advice = "raise the topic's max.message.bytes, or lower the producer option batch.size"
            return Reply(Outcome.DECLINED, "this message, or its batch, was too large", advice)
        return Reply(
            Outcome.REJECTED,
            "Kafka cannot carry this event",
            f"its {size:,} bytes and its headers are over the producer's limit, "
            f"message.max.bytes = {limit}, or the topic's max.message.bytes: raise the limit, "
            "then replay it",
        )


class KafkaSender(ClientSender):
    client_class = _Topic
