"""Enqueued Celery tasks, for the administrator."""

from outbox.manage.views import Page, TaskDetail, TaskInfo
from outbox.model.tasks import TaskState
from outbox.web.api.common import Key, Paging, json_router
from outbox.web.route import CallersAdmin

router = json_router("tasks")


@router.get("/tasks")
def list_tasks(
    admin: CallersAdmin, page: Paging, state: TaskState | None = None, name: Key | None = None
) -> Page[TaskInfo]:
    """The newest come first."""
    return admin.tasks.list(state=state, name=name, **page)


@router.get("/tasks/{id}")
def get_task(id: str, admin: CallersAdmin) -> TaskDetail:
    """`id` is what `enqueue` returned."""
    return admin.tasks.get(id)


@router.post("/tasks/{id}/cancel")
def cancel_task(id: str, admin: CallersAdmin) -> TaskDetail:
    """Cancel a task that has not begun."""
    return admin.tasks.cancel(id)


@router.post("/tasks/{id}/retry")
def retry_task(id: str, admin: CallersAdmin) -> TaskDetail:
    """Run a failed or cancelled task again, or one that waits for a retry now."""
    return admin.tasks.retry(id)


@router.post("/task-names/{name}/pause", status_code=204)
def pause_tasks(name: str, admin: CallersAdmin) -> None:
    """Hold the tasks of this name, in every tenant. Those that are running finish."""
    admin.tasks.pause(name)


@router.post("/task-names/{name}/resume", status_code=204)
def resume_tasks(name: str, admin: CallersAdmin) -> None:
    admin.tasks.resume(name)
