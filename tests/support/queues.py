"""Stand-ins on loopback: moto's server for SQS, and librdkafka's mock cluster for Kafka."""

import os
import sys
import uuid
from contextlib import closing

import pytest

from outbox.local.ports import LOOPBACK, free_port, is_listening
from outbox.local.process import Process
from tests.support.waiting import wait_for

MOCK_CLUSTER = """
import time, confluent_kafka
client = confluent_kafka.Producer({"test.mock.num.brokers": 3, "log_level": 0})
brokers = client.list_topics(timeout=60).brokers.values()
print("servers", ",".join(f"{broker.host}:{broker.port}" for broker in brokers), "ready")
time.sleep(86400)
"""
# Nothing may look for credentials on this machine, or ask the instance metadata service.
NO_AWS_ACCOUNT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}


class Moto(Process):
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        argv = [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(self.port)]
        super().__init__("moto", argv, log_path=folder / "moto.log", env=NO_AWS_ACCOUNT)

    def is_ready(self):
        return is_listening(self.port)


class SqsQueue:
    def __init__(self, server, name, **attributes):
        import boto3

        keys = {"access_key_id": "testing", "secret_access_key": "hunter2"}
        self.client = boto3.Session().client(
            "sqs",
            endpoint_url=server.url,
            region_name="eu-west-1",
            **{f"aws_{name}": value for name, value in keys.items()},
        )
        if name.endswith(".fifo"):
            attributes["FifoQueue"] = "true"
        self.url = self.client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
        assert self.url.startswith(server.url)
        self.fields = {"queue_url": self.url, "region": "eu-west-1", **keys}

    def receive(self):
        """Take every message from the queue."""
        taken = []
        wanted = {"MessageAttributeNames": ["All"], "MessageSystemAttributeNames": ["All"]}
        while batch := self.client.receive_message(
            QueueUrl=self.url, MaxNumberOfMessages=10, **wanted
        ).get("Messages"):
            taken += batch
            for message in batch:
                self.client.delete_message(
                    QueueUrl=self.url, ReceiptHandle=message["ReceiptHandle"]
                )
        return taken


class MockKafka(Process):
    def __init__(self, folder):
        super().__init__(
            "kafka", [sys.executable, "-uc", MOCK_CLUSTER], log_path=folder / "kafka.log"
        )

    def is_ready(self):
        return " ready\n" in self.log

    @property
    def servers(self):
        return self.log.partition("servers ")[2].split()[0]


class KafkaTopic:
    def __init__(self, server, name):
        from confluent_kafka import Producer

        self.name, self.servers = name, server.servers
        self.fields = {"bootstrap_servers": self.servers, "topic": name}
        # The mock cluster creates a topic when a producer asks about it.
        listed = Producer({"bootstrap.servers": self.servers}).list_topics(name, timeout=60)
        self.partitions = list(listed.topics[name].partitions)

    def receive(self):
        """Read every partition from its start to its end."""
        from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

        config = {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False}
        config |= {"bootstrap.servers": self.servers, "fetch.wait.max.ms": 10}
        with closing(Consumer(config)) as consumer:
            consumer.assign(
                [TopicPartition(self.name, n, OFFSET_BEGINNING) for n in self.partitions]
            )
            messages, ended = [], set()
            while len(ended) < len(self.partitions):
                message = wait_for(lambda: consumer.consume(1, 0.1))[0]
                if message.error() is None:
                    messages.append(message)
                else:
                    assert message.error().name() == "_PARTITION_EOF"
                    ended.add(message.partition())
        return messages


@pytest.fixture
def no_aws_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in NO_AWS_ACCOUNT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def sqs_server(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture
def sqs_queue(sqs_server, no_aws_account):
    return lambda suffix="", **given: SqsQueue(sqs_server, uuid.uuid4().hex + suffix, **given)


@pytest.fixture(scope="session")
def kafka_server(tmp_path_factory):
    with MockKafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture
def kafka_topic(kafka_server):
    return KafkaTopic(kafka_server, uuid.uuid4().hex)
