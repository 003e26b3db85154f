"""Celery and kombu endpoints, on real Redis and RabbitMQ."""

import asyncio
import base64
import json
import os
import signal
import socket
import sys
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import redis
from kombu import Connection, Exchange, Queue

from outbox.endpoints.broker import sender as broker
from outbox.endpoints.broker.sender import BrokerSender
from outbox.endpoints.broker.spec import celery_target, kombu_target
from outbox.local.ports import free_port
from outbox.local.process import Process
from outbox.model.endpoint import Kind
from outbox.model.reply import Outcome
from tests.support.processes import descendants
from tests.support.waiting import wait_for
from tests.support.wire import local_tls, raw_server


@pytest.fixture
def rig(make_rig):
    return make_rig(BrokerSender, broker_timeout=14)


@pytest.fixture(params=["redis", "rabbitmq"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def url(server, request):
    return request.getfixturevalue("redis_url") if server.url.startswith("redis") else server.url


@pytest.fixture
def name():
    return uuid.uuid4().hex


@contextmanager
def bound_queue(url, name, key):
    with Connection(url) as connection:
        queue = Queue(name, Exchange(name, "topic"), key)(connection)
        queue.declare()
        yield queue


@contextmanager
def frozen(server):
    def has_stopped(process):
        try:
            is_signalled = os.getpgid(process.pid) == server.pid
            return not is_signalled or process.status() in ("stopped", "zombie")
        except (ProcessLookupError, psutil.NoSuchProcess):
            return True

    family = [psutil.Process(server.pid), *descendants(server.pid)]
    server.signal(signal.SIGSTOP, group=True)
    try:
        # Until one thread gets the processor and takes the signal, the others go on answering.
        wait_for(lambda: all(map(has_stopped, family)), interval=0.001)
        yield
    finally:
        server.signal(signal.SIGCONT, group=True)


def test_a_users_worker_runs_the_task(rig, url, name, tmp_path, monkeypatch):
    ledger = tmp_path / "ledger"
    ledger.touch()
    env = {"SHOP_BROKER": url, "SHOP_LEDGER": str(ledger), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "celery", "-A", "user_app", "worker", "-Q", name, "-l", "INFO"]
    command += ["--pool=solo", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    options = {"log_path": tmp_path / "log", "env": os.environ | env, "cwd": Path(__file__).parent}
    text = '{"z":1.10,"__type__":"datetime","__value__":"Größe 😀"}'
    with Process("shop", command, **options) as worker:
        worker.wait_for_log("ready.")
        monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
        endpoint = rig.endpoint(celery_target(url, "shop.book", queue=name), Kind.CELERY)
        headers = {"x-a": "1", "__type__": "unknown", "__value__": "2"}
        replies = [
            rig.send(endpoint, body=text.encode(), headers=headers, tenant="acme"),
            rig.send(endpoint, body=text.encode(), tenant="acme", attempt=2),
            rig.send(endpoint, body=b"\0\xff", event_id="evt_2"),
        ]
        assert [reply.outcome for reply in replies] == [Outcome.SUCCEEDED] * 3
        wait_for(lambda: ledger.read_text().count("\n") == 3, message=lambda: worker.log)
        assert "Größe" not in worker.log
        worker.kill()
    first, again, binary = map(json.loads, ledger.read_text().splitlines())
    assert first.pop("task_id") == again["task_id"] != binary["task_id"]
    assert first == {
        "webhook_id": "acme:evt_1",
        "event_id": "evt_1",
        "tenant": "acme",
        "exchange": "events",
        "routing_key": "order.paid",
        "ordering_key": None,
        "content_type": "application/json",
        "headers": {"x-a": "1", "__value__": "2"},
        "attempt": 1,
        "by_tenant": False,
        "body": text,
        "body_encoding": "utf-8",
    }
    assert (binary["body_encoding"], base64.b64decode(binary["body"])) == ("base64", b"\0\xff")


@pytest.mark.parametrize("body", [b'{"z":1.10}', b"\0\xff", b""])
def test_an_exchange_gets_the_body_byte_for_byte(rig, url, name, body):
    with bound_queue(url, name, "order.*") as queue:
        endpoint = rig.endpoint(kombu_target(url, name), Kind.KOMBU)
        reply = rig.send(endpoint, body=body, headers={"x-a": "1", "compression": "z", "CC": "b"})
        message = queue.get(no_ack=True)
    assert reply.outcome is Outcome.SUCCEEDED
    assert (message.body or b"", message.content_type) == (body, "application/json")
    assert (message.properties["message_id"], message.properties["delivery_mode"]) == ("evt_1", 2)
    assert message.headers == {
        "x-a": "1",
        "webhook-id": "evt_1",
        "outbox-routing-key": "order.paid",
    }


def test_a_message_routed_nowhere_is_no_success(rig, url, name):
    endpoint = rig.endpoint(kombu_target(url, name), Kind.KOMBU)
    assert rig.send(endpoint).outcome in (Outcome.FAILED, Outcome.DECLINED)
    with bound_queue(url, name, "user.*") as queue:
        assert rig.send(endpoint).outcome is Outcome.DECLINED
        assert rig.send(endpoint, routing_key="user.new").outcome is Outcome.SUCCEEDED
        fixed = rig.endpoint(kombu_target(url, name, routing_key="user.any"), Kind.KOMBU)
        assert rig.send(fixed).outcome is Outcome.SUCCEEDED
        assert queue.purge() == 2


def test_a_failover_list_reaches_the_broker_that_is_up(rig, url, name):
    down = f"{url.partition(':')[0]}://me:hunter2@127.0.0.1:{free_port()}/0"
    with bound_queue(url, name, "#") as queue:
        for urls in ((down, url), (url, down), (down, down, url)):
            endpoint = rig.endpoint(kombu_target(";".join(urls), name), Kind.KOMBU)
            assert rig.send(endpoint).outcome is Outcome.SUCCEEDED
            assert (endpoint.target["broker"].count(";"), "hunter2" in str(endpoint)) == (
                len(urls) - 1,
                False,
            )
        assert queue.purge() == 3


def test_rabbitmq_refusals(rig, rabbitmq_server, name):
    url = rabbitmq_server.url
    task = rig.endpoint(celery_target(url, "shop.book", queue=name), Kind.CELERY)
    assert rig.send(task).summary == "the queue does not exist"
    with Connection(url) as connection:
        full = {"x-max-length": 1, "x-overflow": "reject-publish"}
        Queue(name, queue_arguments=full)(connection).declare()
    assert [rig.send(task).outcome for _ in range(2)] == [Outcome.SUCCEEDED, Outcome.FAILED]
    reply = rig.send(rig.endpoint(kombu_target(url, name), Kind.KOMBU), event_id="é" * 100)
    assert (reply.outcome, "255" in reply.detail) == (Outcome.REJECTED, True)


@pytest.mark.parametrize("password", ["hunter2", "hunter2/x"])
def test_a_wrong_password_fails_and_shows_nowhere(rig, redis_server, password):
    url = redis_server.url.replace("//", f"//someone:{password}@")
    endpoint = rig.endpoint(celery_target(url, "shop.book"), Kind.CELERY)
    reply = rig.send(endpoint)
    assert reply.outcome is Outcome.FAILED
    assert "hunter2" not in f"{reply} {endpoint}"


@pytest.mark.parametrize(("scheme", "query"), [("amqps", ""), ("amqps", "?ssl=1"), ("rediss", "")])
def test_a_brokers_certificate_must_be_for_its_name(make_rig, tmp_path, scheme, query):
    ca_file, tls = local_tls(tmp_path, "broker.test")
    rig = make_rig(BrokerSender, ca_file=ca_file)
    with raw_server(lambda *_: False, tls) as server:
        target = celery_target(f"{scheme}://127.0.0.1:{server.port}/0{query}", "shop.book")
        reply = rig.send(rig.endpoint(target, Kind.CELERY))
    assert (reply.outcome, "mismatch" in reply.detail) == (Outcome.FAILED, True), reply


def test_each_broker_of_a_failover_list_is_verified_by_its_own_name(rig, tmp_path, monkeypatch):
    look_up, names = socket.getaddrinfo, []
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("127.0.0.1", *rest))
    _, untrusted = local_tls(tmp_path, "broker.test")
    untrusted.sni_callback = lambda connection, name, context: names.append(name)
    with raw_server(lambda *_: False, untrusted) as server:
        url = f"amqps://a.test:{server.port}//;amqps://b.test:{server.port}//"
        rig.send(rig.endpoint(celery_target(url, "shop.book"), Kind.CELERY))
    assert names == ["a.test", "b.test"]


def test_a_frozen_broker_frees_its_threads_and_is_used_again(make_rig, server, url, name):
    rig = make_rig(BrokerSender, broker_timeout=0.4)
    with bound_queue(url, name, "#"):
        endpoint = rig.endpoint(kombu_target(url, name), Kind.KOMBU)
        wait_for(lambda: rig.send(endpoint).outcome is Outcome.SUCCEEDED)
        with frozen(server):
            connected, connecting = rig.send(endpoint), rig.send(endpoint)
        # With this summary the thread itself came back, ahead of the request's deadline.
        assert connected.summary == connecting.summary == "the broker did not take the message"
        wait_for(lambda: rig.send(endpoint).outcome is Outcome.SUCCEEDED)


def test_at_the_deadline_only_what_was_tried_costs_an_attempt(make_rig, redis_url, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(broker.Link, "publish", lambda link, message: release.wait(60))
    rig = make_rig(BrokerSender, request_timeout=0.5)
    endpoint = rig.endpoint(celery_target(redis_url, "shop.book"), Kind.CELERY)
    try:
        outcomes = [reply.outcome for reply in rig.send_at_once(endpoint, 6)]
    finally:
        release.set()
    assert outcomes == [Outcome.FAILED] * broker.LINKS_PER_ENDPOINT + [Outcome.UNAVAILABLE] * 2


def test_connections_are_few_reused_and_closed_when_idle(make_rig, redis_url, name, monkeypatch):
    monkeypatch.setattr(BrokerSender.client_class, "idle_seconds", 0.2)
    rig = make_rig(BrokerSender)
    options = {"client_name": name, "global_keyprefix": "shop:"}
    target = celery_target(redis_url, "shop.book", transport_options=options)
    endpoint = rig.endpoint(target, Kind.CELERY)
    with redis.Redis.from_url(redis_url) as client:

        def all_closed():
            rig.run(asyncio.sleep(0.05))
            return name not in [entry["name"] for entry in client.client_list()]

        before = client.info()["total_connections_received"]
        assert {reply.outcome for reply in rig.send_at_once(endpoint, 100)} == {Outcome.SUCCEEDED}
        assert client.info()["total_connections_received"] - before < 25
        wait_for(all_closed)
        assert rig.send(endpoint).outcome is Outcome.SUCCEEDED
        assert client.llen("shop:celery") == 101
