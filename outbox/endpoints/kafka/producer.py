"""One endpoint's Kafka producer, and the thread that collects its acknowledgements."""

import asyncio
import ssl
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaException, Producer

from outbox.endpoints.headers import ROUTING_KEY_HEADER
from outbox.model.customers import key_for_brokers
from outbox.model.event import Event
from outbox.threads import resolve, start_thread

DEFAULT_MAX_MESSAGE_BYTES = 1_048_588  # A broker has the same default.
_POLL_SECONDS = 0.2


def producer_config(
    target: Mapping[str, Any], timeout: float, ca_file: Path | None
) -> dict[str, Any]:
    login = "username" in target
    config = {
        "client.id": "celery-mongo-outbox",
        "enable.idempotence": True,
        "partitioner": "murmur2_random",  # A key gets the partition that Java's client gives it.
        "allow.auto.create.topics": False,
        "topic.metadata.propagation.max.ms": 1000,
        "message.max.bytes": DEFAULT_MAX_MESSAGE_BYTES,
        "linger.ms": 1,
        # A broker applies a topic's size limit to the whole batch. A larger message goes alone.
        "batch.size": 16_384,
        "log_level": 2,  # Errors go into the attempt, and not to stderr at each reconnection.
    }
    if ca_file and not {"ssl.ca.location", "ssl.ca.pem"} & target["producerOptions"].keys():
        # Once it is given an authority, librdkafka no longer looks for the system's.
        system = ssl.get_default_verify_paths()
        config["ssl.ca.location"] = system.cafile or system.capath or str(ca_file)
        config["ssl.ca.pem"] = ca_file.read_text("ascii", "ignore")
    if login:
        config["sasl.mechanism"] = target.get("saslMechanism", "PLAIN")
        config |= {"sasl.username": target["username"], "sasl.password": target["password"]}
    return {
        **config,
        **target["producerOptions"],
        "bootstrap.servers": target["bootstrapServers"],
        "security.protocol": target.get("securityProtocol", "sasl_ssl" if login else "plaintext"),
        "acks": "all",
        # librdkafka looks for overdue messages once a second. It should drop the message before
        # the attempt ends, so that it does not send it afterwards.
        "message.timeout.ms": round(1000 * max(timeout - 1, timeout / 2, 0.01)),
    }


class TopicProducer:
    """It is used on one event loop. Its thread does all that can block."""

    def __init__(self, topic: str, config: dict[str, Any]) -> None:
        self.last_error = ""
        """Why the latest connection failed. A message's own error says only that it timed out."""
        self.is_broken = False
        self._topic = topic
        self._loop = asyncio.get_running_loop()
        self._client: asyncio.Future[Any] = self._loop.create_future()
        self._closing = threading.Event()
        self._closed: asyncio.Future[None] = self._loop.create_future()
        start_thread("outbox-kafka", self._run, config)

    async def produce(self, event: Event) -> None:
        """Return once all in-sync replicas have the message, or raise `KafkaException`."""
        client = await asyncio.shield(self._client)
        if isinstance(client, Exception):
            raise client
        ours = {
            "webhook-id": event.webhook_id,
            ROUTING_KEY_HEADER: event.routing_key,
            "content-type": event.content_type,
        }
        headers = {name: text for name, text in event.headers.items() if name.lower() not in ours}
        report: asyncio.Future[Any] = self._loop.create_future()
        client.produce(
            self._topic,
            value=event.body,
            key=key_for_brokers(event),
            headers=headers | ours,
            on_delivery=lambda error, _: resolve(report, error),
        )
        if error := await report:
            raise KafkaException(error)
        self.last_error = ""

    async def close(self) -> None:
        """Drop what has not been sent, and disconnect."""
        self._closing.set()
        await self._closed

    def _run(self, config: dict[str, Any]) -> None:
        try:
            client = Producer(config | {"error_cb": self._note_error})
        except Exception as error:
            self.is_broken = True
            resolve(self._client, error)
        else:
            resolve(self._client, client)
            while not self._closing.is_set():
                try:
                    client.poll(_POLL_SECONDS)
                except KafkaException as error:  # Only a fatal error is raised here.
                    self.is_broken, self.last_error = True, error.args[0].str()
            client.purge()
            client.poll(0)
            del self._client  # This thread now holds the last reference, and does the slow close.
            del client
        resolve(self._closed, None)

    def _note_error(self, error: Any) -> None:
        if error.name() != "_ALL_BROKERS_DOWN":  # This one follows the error that says why.
            self.last_error = error.str()
