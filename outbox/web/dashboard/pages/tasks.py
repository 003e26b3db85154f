"""The enqueued Celery tasks: counts by name, a list, and one task with its steps and attempts."""

from starlette.responses import Response

from outbox.ops.health.endpoints import stranded
from outbox.web.dashboard.badges import TASK_BADGES
from outbox.web.dashboard.page_request import PageRequest


def show(request: PageRequest) -> Response:
    tasks, state, name = request.admin.tasks, request.query("status"), request.query("name")
    counts = [one for one in tasks.counts() if name in (None, one.name)]
    return request.page(
        "tasks",
        found=tasks.list(state=state, name=name, cursor=request.query("cursor")),
        filters=request.filters("status", "name"),
        states=TASK_BADGES,
        counts=counts,
        findings=list(stranded(counts)),
    )


def show_one(request: PageRequest) -> Response:
    task = request.admin.tasks.get(request.path("id"))
    return request.page("task", task=task, states=TASK_BADGES)


def cancel(request: PageRequest) -> Response:
    task = request.admin.tasks.cancel(request.path("id"))
    return request.done("The task is cancelled.", request.links.to("tasks", task.id))


def retry(request: PageRequest) -> Response:
    task = request.admin.tasks.retry(request.path("id"))
    return request.done("The task will run again.", request.links.to("tasks", task.id))


def pause(request: PageRequest) -> Response:
    request.admin.tasks.pause(request.form.get("name", ""))
    return request.done(
        "Tasks of that name are held until you resume them.", request.links.to("tasks")
    )


def resume(request: PageRequest) -> Response:
    request.admin.tasks.resume(request.form.get("name", ""))
    return request.done("Tasks of that name run again.", request.links.to("tasks"))
