import asyncio
import json
import signal
import socket
import ssl

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer

from outbox.endpoints.kafka import producer
from outbox.endpoints.kafka.producer import producer_config
from outbox.endpoints.kafka.sender import KafkaSender
from outbox.endpoints.kafka.spec import kafka_target
from outbox.endpoints.options import InvalidOption
from outbox.local.ports import free_port
from outbox.model.reply import Outcome
from tests.support.waiting import wait_for
from tests.support.wire import local_tls


@pytest.fixture
def rig(make_rig):
    return make_rig(KafkaSender, request_timeout=60, claim_timeout=90)


def test_the_value_is_the_payload_and_the_key_is_the_ordering_key(rig, kafka_topic):
    endpoint = rig.endpoint(kafka_target(**kafka_topic.fields), "kafka")
    headers = {"traceparent": "00-1", "Webhook-Id": "forged"}
    for body in (b"\xff\0", b""):
        reply = rig.send(endpoint, body=body, ordering_key="é-7", headers=headers)
        assert reply.outcome is Outcome.SUCCEEDED
    first, second = kafka_topic.receive()
    # A null value would be a tombstone, which deletes the key from a compacted topic.
    assert (first.value(), second.value()) == (b"\xff\0", b"")
    assert (first.key().decode(), first.partition()) == ("é-7", second.partition())
    assert dict(first.headers()) == {
        "traceparent": b"00-1",
        "webhook-id": b"evt_1",
        "outbox-routing-key": b"order.paid",
        "content-type": b"application/json",
    }


def test_a_burst_shares_one_producer_which_is_closed_when_idle(rig, kafka_topic, monkeypatch):
    endpoint = rig.endpoint(kafka_target(**kafka_topic.fields), "kafka")
    assert {reply.outcome for reply in rig.send_at_once(endpoint, 200)} == {Outcome.SUCCEEDED}
    assert [message.key() for message in kafka_topic.receive()] == [None] * 200
    [client] = rig.sender._clients.values()
    monkeypatch.setattr(client, "idle_seconds", 0)
    rig.send(endpoint)
    rig.run(asyncio.wait_for(client._producer._closed, 60))
    assert rig.send(endpoint).outcome is Outcome.SUCCEEDED


def test_a_message_over_the_limit_fails_for_good_until_the_limit_is_raised(rig, kafka_topic):
    body = b"x" * 1_100_000
    reply = rig.send(rig.endpoint(kafka_target(**kafka_topic.fields), "kafka"), body=body)
    assert (reply.outcome, "message.max.bytes = 1048588" in reply.error) == (Outcome.REJECTED, True)
    raised = kafka_target(**kafka_topic.fields, producer_options={"message.max.bytes": 2_000_000})
    assert rig.send(rig.endpoint(raised, "kafka"), body=body).outcome is Outcome.SUCCEEDED


@pytest.mark.parametrize("sizes", [[100_000] * 10, [1000] * 30 + [300_000] + [1000] * 30], ids=len)
def test_a_large_event_shares_its_batch_with_no_other(rig, kafka_topic, monkeypatch, sizes):
    """The mock cluster has no size limits, so the producer's statistics show the batches."""
    batches = []

    def note(text):
        if topic := json.loads(text)["topics"].get(kafka_topic.name):
            batches.append(topic["batchsize"])

    watching = {"stats_cb": note, "statistics.interval.ms": 10, "linger.ms": 200}
    monkeypatch.setattr(producer, "Producer", lambda config: Producer(config | watching))
    endpoint = rig.endpoint(kafka_target(**kafka_topic.fields), "kafka")

    async def send_all():
        sends = (rig.sending(endpoint, body=b"x" * size, ordering_key="a") for size in sizes)
        return await asyncio.gather(*sends)

    assert {reply.outcome for reply in rig.run(send_all())} == {Outcome.SUCCEEDED}
    wait_for(lambda: sum(one["sum"] for one in batches) >= sum(sizes))
    assert max(one["max"] for one in batches) < 1.01 * max(sizes)


def test_a_refusal_for_size_is_final_only_for_an_event_that_went_alone(rig, monkeypatch):
    async def refuse(*_):
        raise KafkaException(KafkaError(KafkaError.MSG_SIZE_TOO_LARGE))

    monkeypatch.setattr(producer.TopicProducer, "produce", refuse)
    for options, size, outcome in [
        ({}, 300_000, Outcome.REJECTED),
        ({}, 1000, Outcome.DECLINED),
        ({"batch.size": "1000000"}, 300_000, Outcome.DECLINED),
    ]:
        target = kafka_target(f"127.0.0.1:{free_port()}", "t", producer_options=options)
        assert rig.send(rig.endpoint(target, "kafka"), body=b"x" * size).outcome is outcome


@pytest.mark.parametrize("signer", ["system", "private", "stranger"])
def test_the_ca_file_adds_to_the_systems_authorities(tmp_path, monkeypatch, signer):
    made = {}
    for name in ("system", "private", "stranger"):
        (tmp_path / name).mkdir()
        made[name] = local_tls(tmp_path / name, "localhost")
    monkeypatch.setenv("SSL_CERT_FILE", str(made["system"][0]))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        target = kafka_target(f"localhost:{server.getsockname()[1]}", "t", security_protocol="ssl")
        config = producer_config(target.secret, 60, made["private"][0])
        client = Producer(config | {"broker.address.family": "v4"})
        client.produce("t", b"")
        try:
            with made[signer][1].wrap_socket(server.accept()[0], server_side=True) as connection:
                heard = connection.recv(1000).decode("latin-1")
        except ssl.SSLError as error:
            heard = error.reason
        client.purge()
    assert ("UNKNOWN_CA" if signer == "stranger" else "celery-mongo-outbox") in heard


def test_a_failure_names_its_cause(rig, make_rig, kafka_topic):
    # Only a refused connection is tried until the time is up. The others end with their answer.
    rigs = [make_rig(KafkaSender, request_timeout=4), rig, rig]
    causes = {
        "Connection refused": {"bootstrap_servers": f"127.0.0.1:{free_port()}"},
        "Unknown topic": {"topic": "misspelt"},
        "compresion": {"producer_options": {"compresion": "zstd"}},
    }

    async def send_all():
        targets = [kafka_target(**kafka_topic.fields | changed) for changed in causes.values()]
        sends = (r.sending(r.endpoint(t, "kafka")) for r, t in zip(rigs, targets, strict=True))
        return await asyncio.gather(*sends)

    for cause, reply in zip(causes, rig.run(send_all()), strict=True):
        assert (reply.outcome, cause in reply.error) == (Outcome.FAILED, True), reply


def test_events_outlast_an_outage_in_order(admin, drain, kafka_topic, kafka_server, db):
    admin.endpoints.add_kind("kafka", "orders", keys="#", **kafka_topic.fields)
    for number in range(3):
        admin.events.publish("order.paid", [number], ordering_key="order-7")
    kafka_server.signal(signal.SIGSTOP)
    try:
        assert not drain(
            request_timeout=0.5, retry_initial=0.3, retry_max=0.3, max_attempts=99
        ).succeeded
    finally:
        kafka_server.signal(signal.SIGCONT)
    assert db.outbox_deliveries.find_one({"lastError": {"$regex": "(?i)timed out"}})
    drain(finish=True)
    assert [json.loads(message.value()) for message in kafka_topic.receive()] == [[0], [1], [2]]


def test_a_login_defaults_to_tls_and_all_replicas_must_acknowledge():
    target = kafka_target("a:9092, b:9092", "orders", username="me", password="hunter2\n")
    config = producer_config(target.secret, 15, None)
    assert (config["security.protocol"], config["sasl.password"]) == ("sasl_ssl", "hunter2")
    assert (config["acks"], config["bootstrap.servers"]) == ("all", "a:9092,b:9092")
    assert "hunter2" not in repr(target)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("bootstrap_servers", "kafka://me:hunter2@a:9092"),
        ("bootstrap_servers", ""),
        ("topic", "a b"),
        ("topic", ".."),
        ("security_protocol", "tls"),
        ("security_protocol", "plaintext"),
        ("sasl_mechanism", "md5"),
        ("username", None),
        ("password", "***"),
        ("producer_options", {"acks": 0}),
        ("producer_options", {"topic.request.required.acks": 1}),
        ("producer_options", {"plugin.library.paths": "x"}),
        ("producer_options", {"compression": {"type": "zstd"}}),
        ("producer_options", {"ssl.ca.pem": "x" * 40_000}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_field_and_quotes_no_secret(field, value):
    good = {"bootstrap_servers": "a", "topic": "t", "username": "me", "password": "hunter2"}
    with pytest.raises(InvalidOption) as refusal:
        kafka_target(**good | {field: value})
    assert (refusal.value.field, "hunter2" in str(refusal.value)) == (field, False)
