"""Sends one event to one Celery or kombu endpoint, once."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from outbox.endpoints.broker.link import IDLE_SECONDS, Link
from outbox.endpoints.broker.messages import build_message
from outbox.endpoints.broker.spec import Broker, read_broker
from outbox.endpoints.clients import Client, ClientSender
from outbox.endpoints.faults import NO_LIBRARY, missing_library
from outbox.endpoints.kinds import Target
from outbox.endpoints.redaction import Redactor, query_values
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings

LINKS_PER_ENDPOINT = 4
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


class _BrokerClient(Client):
    destination, idle_seconds = "the broker", IDLE_SECONDS

    def __init__(self, endpoint: Endpoint, target: Target, settings: Settings) -> None:
        super().__init__(endpoint, target, settings)
        self._endpoint_id = endpoint.id
        self._broker = broker = read_broker(target)
        self._library_to_check = _LIBRARIES.get(re.split("[+:]", broker.url)[0].lower())
        self._threads = ThreadPoolExecutor(LINKS_PER_ENDPOINT, "outbox-broker")
        self._free_links = [Link(broker, settings, self.timeout) for _ in range(LINKS_PER_ENDPOINT)]

    async def send(self, event: Event) -> Reply:
        if self._library_to_check and (missing := missing_library(*self._library_to_check)):
            return missing
        self._library_to_check = None
        message = build_message(self._endpoint_id, self._broker, event)
        return await self.on_thread(self._threads, partial(self._publish, message))

    def failure(self, error: Exception, event: Event) -> Reply:
        detail = Redactor(_credentials(self._broker))(f"{type(error).__name__}: {error}")
        if isinstance(error, ImportError):
            return Reply(Outcome.UNAVAILABLE, NO_LIBRARY, detail)
        return Reply(Outcome.FAILED, "the broker did not take the message", detail)

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)
        await asyncio.gather(*(asyncio.to_thread(link.close) for link in self._free_links))

    def _publish(self, message: dict[str, Any]) -> Reply:
        link = self._free_links.pop()
        try:
            if link.publish(message):
                return Reply(Outcome.SUCCEEDED, "published")
        finally:
            self._free_links.append(link)
        if self._broker.task:
            return Reply(Outcome.FAILED, "the queue does not exist", "start a worker for it")
        return Reply(Outcome.DECLINED, "no queue is bound for the routing key")


class BrokerSender(ClientSender):
    client_class = _BrokerClient


def _credentials(broker: Broker) -> list[str]:
    found = [broker.url, *query_values(broker.url.partition("?")[2])]
    for url in broker.url.split(";"):
        password = url.partition("://")[2].rpartition("@")[0].partition(":")[2]
        # A password with a bare "/" is misread as a port, and the error quotes that piece.
        found += [password, *re.split("[/?#@:]", password)]
    return found + [text for text in broker.transport_options.values() if isinstance(text, str)]
