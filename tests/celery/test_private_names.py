"""The private names of Celery, kombu and redis-py that the outbox overrides or reads."""

import inspect
import socket

import kombu
import pytest
from celery import Celery, beat
from celery.utils.dispatch import Signal
from kombu.transport import redis as kombu_redis


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("_connparams", [True]),
        ("_put", ["queue", {}]),
        ("_brpop_start", []),
        ("_brpop_read", []),
    ],
)
def test_kombu_has_the_methods_that_our_channel_overrides(method, arguments):
    inspect.signature(getattr(kombu_redis.Channel, method)).bind("self", *arguments)


def test_kombu_and_redis_keep_the_state_that_our_channel_reads(redis_url):
    with kombu.Connection(redis_url) as connection:
        channel = connection.default_channel
        received = []
        for name in ("a", "b"):
            channel.basic_consume(name, True, received.append, name)
        kombu.Producer(channel).publish("first", routing_key="a")
        connection.drain_events(timeout=30)
        assert channel._queue_cycle.items[-1] == "a"
        assert not channel._in_poll
        assert channel._closing is False
        channel._brpop_start()
        assert isinstance(channel._in_poll._sock, socket.socket)
        kombu.Producer(channel).publish("second", routing_key="b")
        channel._brpop_read()
        channel.connection._deliver(received[0].serializable(), "a")
        assert [message.payload for message in received] == ["first", "second", "first"]


def test_beat_rebuilds_its_heap_when_that_is_dropped():
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.beat_schedule = {"tick": {"task": "tick", "schedule": 3600}}
    scheduler = beat.Scheduler(app)
    scheduler.tick()
    before, scheduler._heap = scheduler._heap, None
    scheduler.tick()
    assert len(scheduler._heap) == len(before) > 0


def test_a_signals_receivers_can_be_dropped_as_the_embedded_worker_does():
    signal, calls = Signal(name="test"), []

    def receiver(**_):
        calls.append(1)

    signal.connect(receiver)
    signal.send(sender=None)
    signal.receivers.clear()
    signal.sender_receivers_cache.clear()
    signal.send(sender=None)
    assert calls == [1]
