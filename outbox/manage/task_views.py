"""What `admin.tasks` returns."""

from dataclasses import dataclass
from datetime import datetime

from outbox.manage.views import AttemptInfo, View
from outbox.model.tasks import TaskState


@dataclass(frozen=True)
class TaskInfo(View):
    """An enqueued Celery task. One that is not `tracked` succeeds when the broker has taken it."""

    id: str
    name: str
    tenant: str
    state: TaskState
    attempts: int
    error: str | None
    queue: str | None  # It is known once the task has been routed, as is `tracked`.
    tracked: bool | None
    ordering_key: str | None
    created_at: datetime | None
    due_at: datetime | None
    finished_at: datetime | None


@dataclass(frozen=True)
class TaskDetail(TaskInfo):
    """An id stands for all its `steps`. The other fields are those of the step that matters most.

    That is a failed one, or else one that is open. In `history`, the newest attempt comes first,
    and `response` is the end of its traceback.
    """

    history: tuple[AttemptInfo, ...]
    steps: tuple[TaskInfo, ...]


@dataclass(frozen=True)
class TaskCounts(View):
    """The tasks of one name, over all tenants. Each count stops at about 10,000."""

    name: str
    paused: bool
    stranded: int  # No live worker has the task and also takes from its queue.
    scheduled: int
    waiting: int
    running: int
    failed: int
    cancelled: int
