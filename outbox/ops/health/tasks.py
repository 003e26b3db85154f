"""Enqueued tasks that no worker can run."""

from collections.abc import Iterator, Sequence

from outbox.manage.task_views import TaskCounts
from outbox.ops.health.finding import Finding, problem
from outbox.ops.wording import some


def stranded(counts: Sequence[TaskCounts]) -> Iterator[Finding]:
    if names := some(f"{one.name} ({one.stranded:,})" for one in counts if one.stranded):
        yield problem(
            "endpoints",
            "tasks_without_app",
            f"No live worker can run these enqueued tasks, so they wait: {names}.",
            "Start `celery -A yourproject worker` with `install(app)`, a release that has the "
            "task, and its queue. See them with `outbox task list --state waiting`.",
        )
