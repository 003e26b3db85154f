"""How a worker takes `outbox.deliver` messages: straight to the engine, past the pool."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.exceptions import InvalidTaskError
from celery.worker import state
from pydantic_core import from_json

from outbox.celery.step import running_node
from outbox.model.delivery import Claim

_ACKNOWLEDGE_SECONDS = 0.02
_REVIEW_SECONDS = 0.2


def deliver(task: Any, app: Any, consumer: Any, **_: Any) -> Callable[..., None]:
    """Celery calls this anew for each connection to the broker."""
    node = running_node()
    engine, task_events = node.engine, node.task_events
    task_events.follow(consumer)
    held: deque[Any] = deque()
    cancelled: dict[str, Any] = {}
    wake_is_scheduled = False
    engine.wake()  # The last connection may have ended before it could.

    def acknowledge_those_with_a_slot() -> None:
        for _ in range(len(held) - engine.excess()):
            with suppress(Exception):  # The connection that it came on may be gone.
                held.popleft().ack()
        if held:
            consumer.timer.call_after(_ACKNOWLEDGE_SECONDS, acknowledge_those_with_a_slot)

    def review_queues() -> None:
        """Stop taking the messages that this worker cannot start, and send back those it took."""
        refused, queues = node.refused_queues(), consumer.task_consumer
        if queues is None or not (refused or cancelled or engine.has_unwanted()):
            return
        for queue in list(queues.queues):
            if queue.name in refused and queues.consuming_from(queue.name):
                queues.cancel_by_queue(queue.name)
                cancelled[queue.name] = queue
        for name in cancelled.keys() - refused:
            queues.add_queue(cancelled.pop(name))
            queues.consume()
        node.return_messages(all_waiting=bool(refused))

    def wake_the_engine() -> None:
        nonlocal wake_is_scheduled
        wake_is_scheduled = False
        engine.wake()

    def on_message(message: Any, *_: Any) -> None:
        nonlocal wake_is_scheduled
        claim = read_claim(message)
        task_events.received(claim)
        state.total_count[task.name] += 1
        state.all_total_count[0] += 1
        engine.submit(claim)
        if not wake_is_scheduled:
            # The call comes after the messages that were fetched with this one.
            wake_is_scheduled = True
            consumer.call_soon(wake_the_engine)
        # MongoDB, not the broker, remembers the claim, so the ack need not wait for the outcome.
        # It waits only for a slot: then the prefetch limit leaves the rest to other workers.
        if not held and not engine.excess():
            message.ack()
            return
        held.append(message)
        if len(held) == 1:
            consumer.timer.call_after(_ACKNOWLEDGE_SECONDS, acknowledge_those_with_a_slot)

    if earlier := getattr(consumer, "outbox_review", None):
        earlier.cancel()
    consumer.outbox_review = consumer.timer.call_repeatedly(_REVIEW_SECONDS, review_queues)
    return on_message


def read_claim(message: Any) -> Claim:
    try:
        claim = Claim(*from_json(message.body)[0])
        "".join(claim).encode()  # Anything but text would fail the write for the whole batch.
    except (ValueError, TypeError, LookupError):
        raise InvalidTaskError(
            "its arguments must be an eventId, a delivery id and a token"
        ) from None
    return claim
