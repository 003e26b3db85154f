"""How the Celery tasks of `Outbox.enqueue` map onto events and endpoints.

A task's message is an event on a reserved exchange, with the task's name as its routing key. Such
an event names code to run, so nothing but `enqueue` may write one. Each pair of a task's name and a
Celery queue is an endpoint, whose id derives from the two.
"""

import hashlib
import json
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

TASKS_EXCHANGE = "outbox.tasks"
# This handler hands untracked tasks to the app's broker. Release 0.2 stored all in its tenant.
TASKS_TENANT = "outbox.tasks"
TASKS_ENDPOINT = "celery"
TASKS_HANDLER = f"{TASKS_TENANT}:{TASKS_ENDPOINT}"

# A task with several steps is in the first of these states that any of them is in.
TaskState = Literal["failed", "running", "waiting", "scheduled", "cancelled", "succeeded"]
STATES: tuple[TaskState, ...] = get_args(TaskState)
OPEN_STATES = STATES[1:4]

_TASK_PREFIX = "task"
_DIGEST_LENGTH = 10


class TaskMessage(NamedTuple):
    """A message as Celery would have sent it. It is the payload of a task's event."""

    name: str
    queue: str | None  # An untracked task needs none.
    tracked: bool
    envelope: str  # The headers, the properties and the route, in kombu's JSON.
    body: bytes
    flow: str = ""  # The eventId of each task that descends from one `enqueue` starts with this.
    generation: int = 0  # It rises when a task passes its id on, as with `replace`.
    key: str | None = None  # The caller's `event_id`.
    begun: str = ""  # This run has called the function of a task that has `rerun` false.

    def encode(self) -> bytes:
        fields = self._asdict()
        body, envelope = fields.pop("body"), fields.pop("envelope")
        return b"\n".join((json.dumps(fields).encode(), envelope.encode(), body))

    @classmethod
    def decode(cls, payload: bytes) -> "TaskMessage":
        """Raises ValueError or TypeError if `enqueue` did not write the payload."""
        fields, envelope, body = payload.split(b"\n", 2)
        return cls(**json.loads(fields), envelope=envelope.decode(), body=body)


def first_step_id(flow: str, position: int, *, leads_to_flow: bool) -> str:
    """`leads_to_flow` says that a later step will have the flow's id as its Celery id."""
    return f"{flow}:{'step' if leads_to_flow else 'member'}-{position}"


def lacks_last_step(flow: str, event_ids: Collection[str]) -> bool:
    """Whether the flow's last step has yet to be stored.

    It never is if a step raised `Ignore`, or if the result backend lost a chord's count.
    """
    is_expected = first_step_id(flow, 0, leads_to_flow=True) in event_ids
    return is_expected and not any(id_.startswith(f"{flow}:{flow}") for id_ in event_ids)


@lru_cache(maxsize=4096)
def digest(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=_DIGEST_LENGTH // 2).hexdigest()


def task_endpoint_id(name: str, queue: str) -> str:
    return _TASK_PREFIX + digest(queue) + digest(name)


def digests_in(id_: str) -> tuple[str, str] | None:
    """Return the digests of the queue and the name, given a task's endpoint id or delivery id."""
    _, mark, digests = id_.partition(_TASK_PREFIX)  # All other ids are hexadecimal.
    return (digests[:_DIGEST_LENGTH], digests[_DIGEST_LENGTH:]) if mark else None
