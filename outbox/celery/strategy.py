"""How a worker takes `outbox.deliver` messages: straight to the engine, past the pool."""

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.exceptions import InvalidTaskError
from celery.worker import state

from outbox.celery.step import running_node
from outbox.model.delivery import Claim

_LOOK_AGAIN = 0.02


def deliver(task: Any, app: Any, consumer: Any, **_: Any) -> Callable[..., None]:
    node = running_node()
    engine, monitor = node.engine, node.monitor
    monitor.follow(consumer)
    held: deque[Any] = deque()

    def acknowledge_those_with_a_slot() -> None:
        for _ in range(len(held) - engine.excess()):
            with suppress(Exception):  # the connection that it came on may be gone
                held.popleft().ack()
        if held:
            consumer.timer.call_after(_LOOK_AGAIN, acknowledge_those_with_a_slot)

    def on_message(message: Any, *_: Any) -> None:
        claim = _read(message)
        monitor.received(claim)
        state.total_count[task.name] += 1
        state.all_total_count[0] += 1
        engine.submit(claim)
        # MongoDB, not the broker, remembers the claim, so the ack need not wait for the outcome.
        # It waits only for a slot: then the prefetch limit leaves the rest to other workers.
        if not held and not engine.excess():
            message.ack()
            return
        held.append(message)
        if len(held) == 1:
            consumer.timer.call_after(_LOOK_AGAIN, acknowledge_those_with_a_slot)

    return on_message


def _read(message: Any) -> Claim:
    try:
        claim = Claim(*json.loads(message.body)[0])
        "".join(claim).encode()  # anything but text would fail the write for the whole batch
    except (ValueError, TypeError, LookupError):
        raise InvalidTaskError(
            "its arguments must be an eventId, a delivery id and a token"
        ) from None
    return claim
