"""Publishing one Celery task for each claim."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

from amqp.exceptions import MessageNacked
from kombu import Producer
from pydantic_core import to_json

from outbox.celery.transport.connection import LazyProducer, connect, queue_depth, task_queue
from outbox.model.delivery import Claim
from outbox.model.tasks import digests_in
from outbox.settings import Settings

DELIVER_TASK = "outbox.deliver"
POLL_TASK = "outbox.poll"
RECOVER_TASK = "outbox.recover"

_CLAIMS_PER_SEND = 500
# Recovery may queue this many messages, or two for each open claim if that is more.
_SMALL_QUEUE = 100
_BODY = b'[%s,{},{"callbacks":null,"errbacks":null,"chain":null,"chord":null}]'


class QueueFull(Exception):
    """The queue already holds more messages than there are claims to start."""


class KombuPublisher:
    """A publisher serves one thread at a time. It connects on first use and after an error.

    With `open_claims` it refuses to let the queue grow past twice that number.
    """

    def __init__(self, settings: Settings, open_claims: Callable[[], int] | None = None) -> None:
        self._settings = settings
        self._open_claims = open_claims
        self._queue = task_queue(settings, "deliver")
        self._producer = LazyProducer(settings, self._open)

    def publish(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        """Returns the errors by delivery id. A message whose publish failed may still arrive."""
        errors: dict[str, Exception] = {}
        for start in range(0, len(claims), _CLAIMS_PER_SEND):
            try:
                errors |= self._send_or_reconnect(claims[start : start + _CLAIMS_PER_SEND])
            except Exception as error:
                self.close()
                cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
                return errors | {claim.delivery_id: cause for claim in claims[start:]}
        return errors

    def tick(self, job: Literal["poll", "recover"] = "poll") -> None:
        """Ask a worker to try for the job's lease now, without waiting for beat."""
        task = POLL_TASK if job == "poll" else RECOVER_TASK
        queue = self._settings.queue_name(job)
        self._publish(queue, *_message(task, str(uuid.uuid4()), ()))

    def close(self) -> None:
        self._producer.close()

    def _open(self) -> Any:
        connection = connect(self._settings)
        self._queue(connection.default_channel).declare()
        return Producer(connection)

    def _send_or_reconnect(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        """An idle connection may have gone stale. A repeated message does nothing."""
        if self._producer.is_open:
            with suppress(Exception):
                return self._send(claims)
            self.close()
        return self._send(claims)

    def _send(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        producer = self._producer.get()
        errors: dict[str, Exception] = {}
        if self._open_claims is not None:
            depth = queue_depth(producer.connection, self._queue.name)
            if depth >= _SMALL_QUEUE and depth >= 2 * self._open_claims():
                full = QueueFull(f"{depth} messages wait in {self._queue.name}: is a worker up?")
                return {claim.delivery_id: full for claim in claims}
        for name, group in groupby(sorted(claims, key=_queue_of), _queue_of):
            queue, some = task_queue(self._settings, name), list(group)
            messages = [_message(DELIVER_TASK, claim.task_id, tuple(claim)) for claim in some]
            if producer.connection.transport.driver_type == "redis":
                producer.channel.put_many(queue.name, messages)
                continue
            for claim, message in zip(some, messages, strict=True):
                try:
                    self._publish(queue.name, *message)
                except MessageNacked as error:
                    errors[claim.delivery_id] = error
        return errors

    def _publish(self, queue: str, headers: dict[str, str], body: bytes) -> None:
        self._producer.publish(body, exchange="", routing_key=queue, headers=headers)


def _queue_of(claim: Claim) -> str:
    """The claims of tasks have a queue for each Celery queue, which its workers declare."""
    digests = digests_in(claim.delivery_id)
    return f"{digests[0]}.deliver" if digests else "deliver"


def _message(task: str, task_id: str, arguments: Sequence[str]) -> tuple[dict[str, str], bytes]:
    """Celery's message protocol 2, written out: `apply_async` costs many times as much."""
    return {"lang": "py", "task": task, "id": task_id}, _BODY % to_json(arguments)
