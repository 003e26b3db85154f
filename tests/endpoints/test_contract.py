"""What every kind of endpoint must do. A new kind adds a fixture named `KIND_destination`.

That fixture, here or in conftest.py, gives a `Destination` on a real server.
"""

import json
import uuid
from collections.abc import Callable
from dataclasses import replace
from pkgutil import resolve_name
from typing import NamedTuple

import pytest
from kombu import Connection, Exchange, Queue

from outbox import Forbidden
from outbox.endpoints.kinds import addable_kinds, spec_of
from outbox.endpoints.options import ALL_OPTIONS, KEYS, SOURCE, Options
from outbox.local.ports import free_port
from outbox.model.reply import Outcome

BODY = '{"z":1.10, "a":"数据"}'.encode()


class Destination(NamedTuple):
    fields: dict  # of an endpoint that works
    unreachable: dict  # of one on a closed port, with the password hunter2
    received: Callable  # gives the bodies that have arrived


@pytest.fixture
def webhook_destination(receiver):
    return Destination(
        {"url": receiver.url()},
        {"url": f"http://me:hunter2@127.0.0.1:{free_port()}/"},
        lambda: [request.body for request in receiver.requests],
    )


@pytest.fixture
def queue(redis_url):
    name = uuid.uuid4().hex
    with Connection(redis_url) as connection:
        bound = Queue(name, Exchange(name, "topic"), "#")(connection)
        bound.declare()
        yield bound


def on_redis(redis_url, queue, body_of, /, **route):
    return Destination(
        {"broker_url": redis_url, **route},
        {"broker_url": f"redis://:hunter2@127.0.0.1:{free_port()}/0", **route},
        lambda: [body_of(message) for message in iter(lambda: queue.get(no_ack=True), None)],
    )


@pytest.fixture
def celery_destination(redis_url, queue):
    def body_of(message):
        return json.loads(message.body)[0][0]["body"].encode()

    return on_redis(redis_url, queue, body_of, task="shop.book", queue=queue.name)


@pytest.fixture
def kombu_destination(redis_url, queue):
    return on_redis(redis_url, queue, lambda message: message.body, exchange=queue.name)


@pytest.fixture
def sqs_destination(sqs_queue):
    queue = sqs_queue()
    return Destination(
        queue.fields,
        queue.fields | {"queue_url": f"http://127.0.0.1:{free_port()}/123456789012/orders"},
        lambda: [message["Body"].encode() for message in queue.receive()],
    )


@pytest.fixture
def kafka_destination(kafka_topic):
    closed = {"bootstrap_servers": f"127.0.0.1:{free_port()}"}
    return Destination(
        kafka_topic.fields,
        kafka_topic.fields | closed | {"username": "me", "password": "hunter2"},
        lambda: [message.value() for message in kafka_topic.receive()],
    )


@pytest.fixture(params=[kind for kind, spec in addable_kinds().items() if spec.sender])
def kind(request):
    return request.param


@pytest.fixture
def destination(kind, request):
    return request.getfixturevalue(f"{kind}_destination")


def test_an_event_arrives_once_and_unchanged_after_saving_what_was_shown(
    kind, destination, admin, drain
):
    added = admin.endpoints.add_kind(kind, "a", keys="#", **destination.fields)
    address = added.target[spec_of(kind).fields[0].stored_name]
    assert address in added.destination
    assert admin.endpoints.update("a", url=address).target == added.target
    admin.events.publish("order.paid", BODY, event_id="one")
    assert drain().succeeded == ("one",)
    assert destination.received() == [BODY]
    if kind != "webhook":
        with pytest.raises(Forbidden):
            admin.restricted().endpoints.add_kind(kind, "b", **destination.fields)


def test_an_outage_is_a_failure_that_shows_no_password(kind, destination, make_rig, settings):
    spec = spec_of(kind)
    rig = make_rig(resolve_name(spec.sender), request_timeout=2)
    target = spec.build(settings, **destination.unreachable)
    assert spec.build(settings, **spec.values(target)).shown == target.shown
    endpoint = rig.endpoint(target, kind)
    reply = rig.send(endpoint)
    assert reply.outcome is Outcome.FAILED
    assert "hunter2" not in f"{reply} {endpoint} {spec.describe(target.shown)}"
    unopened = rig.send(replace(endpoint, id="another", revision=2))
    assert unopened.outcome is Outcome.UNAVAILABLE


def test_pythons_keywords_are_the_options():
    assert Options.__optional_keys__ == {one.name for one in (KEYS, SOURCE, *ALL_OPTIONS)}
