import time
from contextlib import closing

import pytest
from amqp.exceptions import MessageNacked
from kombu import Queue

from outbox.celery.transport.connection import connect, task_queue
from outbox.celery.transport.publisher import KombuPublisher
from outbox.model.delivery import Claim
from outbox.settings import Settings
from tests.faults.support import assert_no_flood
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def rabbitmq(tmp_path_factory):
    with RabbitMQ(tmp_path_factory.mktemp("rabbitmq")) as server:
        yield server


def test_the_main_job_and_a_restart_of_the_broker(site, stack, rabbitmq, receiver):
    stack.env["OUTBOX_BROKER_URL"] = rabbitmq.url
    workers = site.start(workers=2, claim_timeout=6, request_timeout=5.9, max_attempts=1)
    with connect(Settings(broker_url=rabbitmq.url, broker_timeout=60)) as connection:
        queue = task_queue(site.settings, "deliver")(connection.default_channel)
        wait_for(lambda: queue.queue_declare().consumer_count == 2)
    site.publish(300)
    site.wait_until_done()
    assert len(receiver.requests) == 300
    assert len(site.db.outbox_attempts.distinct("worker")) == 2

    receiver.respond = lambda request: time.sleep(0.1) or 200
    site.publish(500)
    receiver.wait_for(350)
    rabbitmq.kill()
    site.publish(100)
    rabbitmq.start()

    site.wait_until_done()
    for process in (*workers, site.beat):
        assert process.running
        assert_no_flood(process, outages=2)
    site.assert_each_arrived_once()


def test_a_message_that_the_broker_does_not_confirm_is_a_failed_publish(rabbitmq, monkeypatch):
    settings = Settings(broker_url=rabbitmq.url, environment="confirms", broker_timeout=60)
    name = settings.queue_name("deliver")
    limit = {"x-max-length": 2, "x-overflow": "reject-publish"}
    full = Queue(name, routing_key=name, queue_arguments=limit)
    monkeypatch.setattr("outbox.celery.transport.publisher.task_queue", lambda *_: full)
    claims = [Claim(f"evt_{n}", f"delivery-{n}", "token") for n in range(4)]

    with closing(KombuPublisher(settings)) as publisher:
        errors = publisher.publish(claims)

    assert list(errors) == ["delivery-2", "delivery-3"]
    assert all(isinstance(error, MessageNacked) for error in errors.values())
    with connect(settings) as connection:
        assert full(connection.default_channel).purge() == 2
