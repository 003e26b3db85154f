"""Random topologies, declared both here and in a real RabbitMQ, must route alike."""

import random
import uuid

import kombu
import pytest

from outbox.model.topology import Binding, ExchangeType
from outbox.routing import RoutingTable

WORDS = ["a", "a", "b", "b", "A", "", "é", "a*", "b#", "*", "#"]
PATTERN_WORDS = WORDS + ["*", "#"] * 3


def dotted(rng, words):
    return ".".join(rng.choices(words, k=rng.randint(0, 4)))


def random_topology(rng, keys):
    prefix = uuid.uuid4().hex
    kinds = [*ExchangeType, ExchangeType.TOPIC, ExchangeType.TOPIC, ExchangeType.DIRECT]
    exchanges = {f"{prefix}.x{n}": kind for n, kind in enumerate(kinds)}
    queues = [f"{prefix}.q{n}" for n in range(20)]

    def bind(**destination):
        source = rng.choice(list(exchanges))
        exact = exchanges[source] is ExchangeType.DIRECT and rng.random() < 0.7
        key = rng.choice(keys) if exact else dotted(rng, PATTERN_WORDS)
        return Binding(source, key, **destination)

    bindings = [bind(endpoint=queue) for queue in queues * 2]
    bindings += [bind(exchange=rng.choice(list(exchanges))) for _ in range(10)]
    return exchanges, queues, bindings


@pytest.mark.parametrize("seed", range(5))
def test_routes_agree(rabbitmq_server, seed):
    rng = random.Random(seed)
    keys = sorted({dotted(rng, WORDS) for _ in range(80)})
    exchanges, queues, bindings = random_topology(rng, keys)
    table = RoutingTable(exchanges, bindings)
    cases = [(exchange, key) for exchange in exchanges for key in keys]
    reached = {case: [] for case in cases}

    with kombu.Connection(rabbitmq_server.url, connect_timeout=60) as connection:
        channel = connection.channel()
        for name, kind in exchanges.items():
            channel.exchange_declare(name, kind.value, auto_delete=False)
        for queue in queues:
            channel.queue_declare(queue, exclusive=True)
        for binding in bindings:
            if binding.endpoint:
                channel.queue_bind(binding.endpoint, binding.source, binding.key)
            else:
                channel.exchange_bind(binding.exchange, binding.source, binding.key)
        for exchange, key in cases:
            channel.basic_publish(channel.prepare_message(b"", properties={}), exchange, key)

        # A channel's messages reach a queue in order, so this one comes last.
        open_queues = set(queues)

        def receive(message):
            info = message.delivery_info
            if info["exchange"]:
                reached[info["exchange"], info["routing_key"]].append(info["consumer_tag"])
            else:
                open_queues.remove(info["consumer_tag"])

        for queue in queues:
            channel.basic_publish(channel.prepare_message(b"", properties={}), "", queue)
            channel.basic_consume(queue, consumer_tag=queue, no_ack=True, callback=receive)
        while open_queues:
            connection.drain_events(timeout=60)

    assert {case: sorted(found) for case, found in reached.items()} == {
        case: list(table.route(*case)) for case in cases
    }
    assert len({frozenset(found) for found in reached.values()}) > 10
