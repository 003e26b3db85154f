import asyncio
import hashlib
import json
import logging
import signal
import socket
from dataclasses import replace

import pytest

from outbox.endpoints.options import InvalidOption
from outbox.endpoints.sqs.sender import SqsSender
from outbox.endpoints.sqs.spec import region_in, sqs_target
from outbox.model.reply import Outcome

pytestmark = pytest.mark.usefixtures("no_aws_account")
# Only pure functions get this URL.
ON_AWS = "https://sqs.eu-west-1.amazonaws.com/123456789012/orders"


@pytest.fixture
def rig(make_rig):
    return make_rig(SqsSender, request_timeout=60, claim_timeout=90)


def attributes_of(message):
    return {name: each["StringValue"] for name, each in message["MessageAttributes"].items()}


def test_the_message_is_the_payload_and_no_header_is_lost(rig, sqs_queue, caplog):
    caplog.set_level(logging.DEBUG)
    queue = sqs_queue()
    plain = {f"h{n}": "v" for n in range(7)}
    odd = {"AWS.x": "1", "a!b": "2", "empty": ""}
    headers = plain | odd | {"traceparent": "00-1", "Webhook-Id": "forged"}
    caplog.clear()
    reply = rig.send(
        rig.endpoint(sqs_target(**queue.fields), "sqs"), body=b"[1.10]", headers=headers
    )
    assert reply.outcome is Outcome.SUCCEEDED
    assert "1.10]" not in caplog.text
    [message] = queue.receive()
    attributes = attributes_of(message)
    assert (message["Body"], len(attributes)) == ("[1.10]", 10)
    assert attributes["traceparent"] == "00-1"
    others = json.loads(attributes.pop("outbox-headers"))
    ours = {"webhook-id": "evt_1", "outbox-routing-key": "order.paid"}
    assert attributes | others == plain | odd | ours | {
        "traceparent": "00-1",
        "content-type": "application/json",
    }


def test_a_fifo_queue_groups_by_ordering_key_and_drops_a_repeat(rig, sqs_queue):
    queue = sqs_queue(".fifo")
    endpoint = rig.endpoint(sqs_target(**queue.fields), "sqs")
    sent = [("a", "order-7"), ("a", "order-7"), ("b", "order-7"), ("c", None), ("d" * 129, "é 7")]
    for event_id, key in sent:
        assert rig.send(endpoint, event_id=event_id, ordering_key=key).outcome is Outcome.SUCCEEDED
    ids = [message["Attributes"] for message in queue.receive()]
    hashed = tuple(hashlib.sha256(text.encode()).hexdigest() for text in sent[-1])
    assert [(each["MessageDeduplicationId"], each["MessageGroupId"]) for each in ids] == [
        *[("a", "order-7"), ("b", "order-7"), ("c", "c"), hashed]
    ]


def test_what_sqs_can_never_carry_fails_for_good_with_the_cause(rig, sqs_queue):
    queue = sqs_queue(MaximumMessageSize="1024")
    endpoint = rig.endpoint(sqs_target(**queue.fields), "sqs")
    for body, cause in [
        (b"x" * 2**20, "limit of 1,048,576"),
        (b"x" * 2000, "1024 bytes"),
        (b"", "empty"),
        (b"\xff", "UTF-8"),
        (b"a\0", "U+0000"),
    ]:
        reply = rig.send(endpoint, body=body)
        assert (reply.outcome, cause in reply.error) == (Outcome.REJECTED, True), reply
    assert queue.receive() == []


def test_a_missing_queue_or_role_is_a_failure_that_can_be_mended(rig, sqs_queue, monkeypatch):
    queue = sqs_queue()
    missing = sqs_target(**queue.fields | {"queue_url": queue.url + "x"})
    reply = rig.send(rig.endpoint(missing, "sqs"))
    assert (reply.outcome, "does not exist" in reply.error) == (Outcome.FAILED, True)

    endpoint = rig.endpoint(sqs_target(queue.url, region="eu-west-1"), "sqs")
    assert "no AWS credentials" in rig.send(endpoint).error
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    assert rig.send(endpoint).outcome is Outcome.SUCCEEDED


def test_events_outlast_an_outage_in_order_and_arrive_once(admin, drain, sqs_queue, sqs_server, db):
    queue = sqs_queue(".fifo")
    admin.endpoints.add_kind("sqs", "orders", keys="#", **queue.fields)
    assert "hunter2" not in str(db.outbox_endpoints.find_one())
    for number in range(3):
        admin.events.publish("order.paid", [number], ordering_key="order-7")
    sqs_server.signal(signal.SIGSTOP)
    try:
        assert not drain(
            request_timeout=0.5, retry_initial=0.3, retry_max=0.3, max_attempts=99
        ).succeeded
    finally:
        sqs_server.signal(signal.SIGCONT)
    assert db.outbox_deliveries.find_one({"lastError": {"$regex": "time"}})
    drain(finish=True)
    assert [json.loads(message["Body"]) for message in queue.receive()] == [[0], [1], [2]]


def test_a_silent_queue_delays_no_other(make_rig, sqs_queue):
    rig, queue = make_rig(SqsSender, request_timeout=60, claim_timeout=90), sqs_queue()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/1/orders"
        stuck = replace(
            rig.endpoint(sqs_target(**queue.fields | {"queue_url": url}), "sqs"), max_concurrency=2
        )

        async def race():
            waiting = [asyncio.create_task(rig.sending(stuck)) for _ in range(60)]
            reply = await rig.sending(rig.endpoint(sqs_target(**queue.fields), "sqs"))
            return reply.outcome, sum(task.cancel() for task in waiting)

        assert rig.run(race()) == (Outcome.SUCCEEDED, 60)


@pytest.mark.parametrize(
    ("given", "field"),
    [
        ({"queue_url": "arn:aws:sqs:eu-west-1:123456789012:orders"}, "queue_url"),
        ({"queue_url": ON_AWS.replace("//", "//me:hunter2@")}, "queue_url"),
        ({"queue_url": ON_AWS.rpartition("/")[0]}, "queue_url"),
        ({"queue_url": "http://127.0.0.1:1/1/orders"}, "region"),
        ({"region": "EU West"}, "region"),
        ({"access_key_id": "AKIA"}, "secret_access_key"),
        ({"secret_access_key": "hunter2"}, "access_key_id"),
        ({"access_key_id": "AKIA", "secret_access_key": "***"}, "secret_access_key"),
    ],
)
def test_bad_input_names_its_field_and_quotes_no_secret(given, field):
    with pytest.raises(InvalidOption) as refusal:
        sqs_target(**{"queue_url": ON_AWS} | given)
    assert (refusal.value.field, "hunter2" in str(refusal.value)) == (field, False)


def test_pasted_values_are_trimmed_and_the_region_comes_from_the_url():
    target = sqs_target(f" {ON_AWS}/\n", access_key_id="AKIA\n", secret_access_key="a/b+c\r\n")
    assert target.secret == {"queueUrl": ON_AWS, "accessKeyId": "AKIA", "secretAccessKey": "a/b+c"}
    assert region_in(ON_AWS) == "eu-west-1"
    assert region_in("https://vpce-1.sqs.us-gov-west-1.vpce.amazonaws.com/1/a") == "us-gov-west-1"
