"""The outbox's own broker as people run it: in lists, behind Sentinel, with TLS and a prefix."""

import json
import select
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import kombu
import pytest
import redis
from celery import Celery
from celery.worker.consumer.tasks import Tasks
from kombu.transport import pyamqp

from outbox import ConfigurationError
from outbox.celery import configuration
from outbox.celery.transport.check import check_broker
from outbox.celery.transport.connection import broker_label, connect, task_queue
from outbox.celery.transport.publisher import KombuPublisher
from outbox.local.binaries import REDIS_SERVER, locate
from outbox.local.ports import free_port, is_listening
from outbox.local.process import Process
from outbox.local.servers import Redis
from outbox.model.delivery import Claim
from outbox.settings import Settings
from tests.support.dispatching import count
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_for
from tests.support.wire import local_tls, raw_server

QUICK = {"OUTBOX_CLAIM_TIMEOUT": 4, "OUTBOX_REQUEST_TIMEOUT": 3, "OUTBOX_BROKER_TIMEOUT": 2}


@pytest.fixture
def new_redis(tmp_path):
    with ExitStack() as servers:
        yield lambda *args: servers.enter_context(Redis(tmp_path / str(free_port()), args=args))


@pytest.fixture
def delivers(db, outbox, add_endpoint):
    add_endpoint()

    def check():
        done = count(db.outbox_events, "DONE")
        for _ in range(5):
            outbox.publish("a")
        wait_for(lambda: count(db.outbox_events, "DONE") == done + 5, 120)

    return check


def problem(url, **settings):
    (check,) = check_broker(Settings(broker_url=url, **settings))
    return check.problem


def worker_secrets(stack, worker, db):
    """All that the worker logs, stores and tells Flower."""
    answers = [
        stack.run(
            "celery",
            "-A",
            "outbox",
            "inspect",
            "-t",
            20,
            "-d",
            f"celery@{socket.gethostname()}",
            what,
        )
        for what in ("stats", "conf")
    ]
    assert [answer.wait() for answer in answers] == [0, 0]
    stored = [list(db[name].find()) for name in db.list_collection_names()]
    return worker.log + repr(stored) + "".join(answer.log for answer in answers)


def test_a_list_fails_over_when_a_broker_goes_silent_and_comes_back(
    db, stack, start, new_redis, delivers
):
    first, second = (new_redis("--requirepass", f"hush-{name}") for name in "ab")
    urls = [f"redis://:hush-{n}@127.0.0.1:{s.port}/0" for n, s in (("a", first), ("b", second))]
    first.kill()
    (worker,) = start(OUTBOX_BROKER_URL=";".join(urls), CELERY_RESULT_BACKEND="django-db", **QUICK)
    delivers()
    assert "hush" not in worker_secrets(stack, worker, db)

    def is_read(url):
        with redis.Redis.from_url(url) as client:
            return any(
                one["cmd"] == "brpop" and "b" in one["flags"] for one in client.client_list()
            )

    first.start()
    wait_for(lambda: is_read(urls[0]) and not is_read(urls[1]))
    delivers()
    first.signal(signal.SIGSTOP)
    delivers()
    wait_for(lambda: is_read(urls[1]))  # Between two fetches the worker is not blocked.
    assert "hush" not in "".join(process.log for process in stack.processes)


@pytest.mark.compat
def test_a_list_of_rabbitmq_servers_fails_over_and_silence_is_noticed(
    db, stack, start, delivers, tmp_path
):
    with RabbitMQ(tmp_path / "rabbitmq") as second, socket.socket() as first:
        first.bind(("127.0.0.1", 0))  # it holds the port, and refuses connections
        urls = f"amqp://ada:hush@127.0.0.1:{first.getsockname()[1]}//;{second.url}"
        (worker,) = start(OUTBOX_BROKER_URL=urls)
        delivers()
        shown = worker_secrets(stack, worker, db)
        assert "hush" not in shown
        assert "guest:guest" not in shown
        down, up = check_broker(Settings(broker_url=urls, broker_timeout=30))
        assert "cannot be reached" in down.problem
        assert up.problem is None
        second.signal(signal.SIGSTOP, group=True)
        worker.wait_for_log("cannot take tasks from OUTBOX_BROKER_URL")
        second.signal(signal.SIGCONT, group=True)
        delivers()


def test_sentinel_through_a_failover(db, stack, start, new_redis, delivers, tmp_path):
    primary = new_redis("--repl-diskless-sync-delay", "0")
    replica = new_redis("--replicaof", "127.0.0.1", str(primary.port))
    replica.wait_for_log("Finished with success")
    port = free_port()
    (tmp_path / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nrequirepass hush\ndir {tmp_path}\n"
        f"sentinel monitor shop 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds shop 60000\nsentinel failover-timeout shop 3000\n"
    )

    def take_for_dead_after(milliseconds):
        """The time is short only for the failover, so that a stall does not pass for a death."""
        with redis.Redis("127.0.0.1", port, password="hush") as client:
            client.execute_command("SENTINEL SET shop down-after-milliseconds", milliseconds)

    argv = [locate(REDIS_SERVER), tmp_path / "sentinel.conf", "--sentinel"]
    with Process("sentinel", argv, log_path=tmp_path / "sentinel.log") as sentinel:
        sentinel.wait_for_log("+slave")
        gone = new_redis()
        gone.kill()
        urls = (
            f"sentinel://127.0.0.1:{gone.port}/0?master_name=shop&sentinel_password=hush;"
            f"sentinel://127.0.0.1:{port}/0"
        )
        (worker,) = start(OUTBOX_BROKER_URL=urls, **QUICK)
        delivers()
        primary.kill()
        take_for_dead_after(1000)
        sentinel.wait_for_log("+switch-master")
        take_for_dead_after(60_000)
        delivers()
        assert problem(urls) is None
        assert "hush" not in worker_secrets(stack, worker, db)


def test_tls_and_transport_options_reach_every_connection(
    stack, start, new_redis, delivers, tmp_path, monkeypatch
):
    authority, _ = local_tls(tmp_path, "localhost")
    port, pem = free_port(), str(tmp_path / "server.pem")
    tls = ("--tls-port", str(port), "--tls-cert-file", pem, "--tls-key-file", pem)
    server = new_redis(*tls, "--tls-auth-clients", "no")
    wait_for(lambda: is_listening(port))
    assert "OUTBOX_CA_FILE" in problem(f"rediss://localhost:{port}/0")
    assert "OUTBOX_CA_FILE" in problem(f"rediss://127.0.0.1:{port}/0", ca_file=authority)
    assert problem(f"rediss://localhost:{port}/0", ca_file=authority) is None

    (stack.folder / "deployment.py").write_text(
        "broker_transport_options = {'global_keyprefix': 'shop:', 'priority_steps': [0, 5]}\n"
        f"broker_use_ssl = {{'ssl_ca_certs': {str(authority)!r}}}\n"
    )
    with redis.Redis(port=server.port, host="127.0.0.1") as client:
        client.execute_command("ACL SETUSER shop on >hush +@all ~shop:* allchannels")
    start(
        OUTBOX_BROKER_URL=f"redis://shop:hush@localhost:{port}/0", CELERY_CONFIG_MODULE="deployment"
    )
    delivers()
    with redis.Redis(port=server.port, host="127.0.0.1") as client:
        assert client.acl_log() == []  # nothing has touched a key without the prefix


@pytest.mark.compat
def test_a_quorum_queue_accepts_the_workers_prefetch_limit(rabbitmq_server, monkeypatch):
    # This is what kombu 5.5 and 5.6 say of RabbitMQ 4.
    monkeypatch.setattr(pyamqp.Transport, "qos_semantics_matches_spec", lambda *_: False)
    queue = kombu.Queue(uuid.uuid4().hex, queue_arguments={"x-queue-type": "quorum"})
    with connect(Settings(broker_url=rabbitmq_server.url)) as connection:
        worker = SimpleNamespace(connection=connection, app=Celery(set_as_current=False))
        connection.default_channel.basic_qos(0, 10, Tasks(worker).qos_global(worker))
        with connection.Consumer(queue):
            assert queue(connection.default_channel).queue_declare().consumer_count == 1


@pytest.mark.compat
def test_rabbitmq_with_a_private_authority(tmp_path):
    authority, _ = local_tls(tmp_path, "localhost")
    server, port = RabbitMQ(tmp_path / "rabbitmq"), free_port()
    with (tmp_path / "rabbitmq/rabbitmq.conf").open("a") as conf:
        conf.write(f"listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.verify = verify_none\n")
        conf.writelines(f"ssl_options.{n}file = {tmp_path}/server.pem\n" for n in ("cert", "key"))
    with server:
        url = f"amqps://guest:guest@localhost:{port}//"
        assert "OUTBOX_CA_FILE" in problem(url, broker_timeout=30)
        assert problem(url, ca_file=authority, broker_timeout=30) is None


@pytest.mark.parametrize("query", ["", "?ssl=1"])
def test_an_amqps_brokers_certificate_must_be_for_its_name(tmp_path, query):
    authority, tls = local_tls(tmp_path, "broker.test")
    with raw_server(lambda *_: False, tls) as server:
        url = f"amqps://127.0.0.1:{server.port}//{query}"
        with (
            connect(Settings(broker_url=url, ca_file=authority)) as connection,
            pytest.raises(Exception, match="mismatch"),
        ):
            connection.connect()


def test_a_broker_that_is_silent_in_the_tls_handshake_is_given_up():
    # The socket closes first, which frees the thread if it still waits.
    with ThreadPoolExecutor(1) as pool, socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"amqps://127.0.0.1:{silent.getsockname()[1]}//"
        assert "timed out" in pool.submit(problem, url, broker_timeout=0.2).result(20)


def test_the_check_names_what_is_wrong_with_redis(new_redis, monkeypatch):
    server = new_redis()
    with redis.Redis.from_url(server.url) as client:
        assert problem(server.url) is None
        assert client.keys() == []
        client.config_set("maxmemory", 1)
        assert f"{server.url}/ is at its maxmemory limit" in problem(server.url)
    replica = new_redis("--replicaof", "127.0.0.1", str(server.port))
    assert "read-only replica" in problem(replica.url)
    cluster = new_redis("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    assert "cluster mode" in problem(f"{cluster.url}/0")
    assert "cluster mode" in problem(f"{cluster.url}/1")
    monkeypatch.setattr(redis.Redis, "info", lambda self: {"redis_version": "6.0.16"})
    assert "is Redis 6.0.16, and the outbox needs 6.2" in problem(server.url)
    server.kill()
    assert "cannot be reached" in problem(server.url)


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("redis://a;amqp://b", "brokers of one kind"),
        ("redis://:hu;sh@a", "%3B"),
        ("redis://:/hush@a", "percent-encode"),
        ("redis://a;redis://:hush@b:port", "cannot be read"),
        ("sentinel://:hush@a", "no master"),
    ],
)
def test_a_bad_broker_url_is_named_without_its_secrets(url, named):
    with pytest.raises(ConfigurationError, match=named) as raised:  # noqa: PT012
        broker_label(Settings(broker_url=url))
        connect(Settings(broker_url=url))
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_a_cancelled_queue_keeps_its_messages_in_order(settings, redis_url, monkeypatch, prefix):
    options = {"broker_transport_options": {"global_keyprefix": prefix}}
    monkeypatch.setattr(configuration, "_overrides", options)
    deliver, received = task_queue(settings, "deliver"), []

    def drain_until(condition):
        def step():
            with suppress(TimeoutError):
                connection.drain_events(timeout=0.05)
            return condition()

        wait_for(step)

    def take(message):
        received.append(json.loads(message.body)[0][0])

    with connect(settings) as connection, closing(KombuPublisher(settings)) as publisher:
        queues = [deliver, task_queue(settings, "poll")]
        consumer = kombu.Consumer(connection, queues, on_message=take, no_ack=True)
        consumer.consume()
        channel = consumer.channel
        drain_until(lambda: channel._in_poll)
        # The open BRPOP takes the first of these before the consumer cancels.
        publisher.publish([Claim(str(n), "delivery", "token") for n in range(5)])
        consumer.cancel_by_queue(deliver.name)
        began = time.monotonic()
        drain_until(lambda: channel._fetch_began > began)
        with redis.Redis.from_url(redis_url) as client:
            assert (client.llen(prefix + deliver.name), received) == (5, [])
        consumer.add_queue(deliver)
        consumer.consume()
        drain_until(lambda: len(received) == 5)
    assert received == list("01234")


def open_fetch(consumer):
    """Leave a BRPOP open, and return its connection."""

    def fetch():
        with suppress(TimeoutError):
            consumer.connection.drain_events(timeout=0.05)
        return consumer.channel._in_poll

    return wait_for(fetch)


def test_a_message_that_reaches_redis_together_with_a_cancel_is_kept(
    settings, redis_server, redis_url, monkeypatch
):
    deliver = task_queue(settings, "deliver")
    with connect(settings) as connection, redis.Redis.from_url(redis_url) as client:
        consumer = kombu.Consumer(connection, [deliver], on_message=print, no_ack=True)
        consumer.consume()
        fetch, sender = open_fetch(consumer), client.connection_pool.make_connection()
        sender.connect()
        read = fetch.read_response

        def resume_and_read():
            redis_server.signal(signal.SIGCONT)
            return read()

        monkeypatch.setattr(fetch, "read_response", resume_and_read)
        redis_server.signal(signal.SIGSTOP)
        try:
            sender.send_command("LPUSH", deliver.name, "a message")
            consumer.cancel_by_queue(deliver.name)
        finally:
            redis_server.signal(signal.SIGCONT)
        assert sender.read_response() == 1
        sender.disconnect()
        assert client.lrange(deliver.name, 0, -1) == [b"a message"]


def test_a_check_for_silence_leaves_a_late_answer_for_the_worker_to_read(settings, redis_url):
    deliver = task_queue(settings, "deliver")
    with connect(settings) as connection:
        consumer = kombu.Consumer(connection, [deliver], on_message=print, no_ack=True)
        consumer.consume()
        channel, answers = consumer.channel, select.poll()
        answers.register(open_fetch(consumer)._sock, select.POLLIN)
        assert answers.poll(60_000)  # Redis answers within a second that the queue is empty.
        channel._fetch_began -= 3600

        channel.check_alive()

        assert answers.poll(0)
