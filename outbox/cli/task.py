"""`outbox task`."""

from typing import TYPE_CHECKING, Any

import click

from outbox.cli import output
from outbox.cli.common import any_tenant, first, json_option, managing, paging
from outbox.errors import NotFound
from outbox.model.names import EVERY_TENANT
from outbox.model.tasks import STATES

if TYPE_CHECKING:
    from outbox.manage import Admin
    from outbox.manage.task_views import TaskInfo

_COLUMNS = ["Tenant", "Time", "Id", "Name", "State", ">Attempts", "Error"]
_task_id = click.argument("task_id", metavar="ID")


@click.group()
def task() -> None:
    """Manage enqueued Celery tasks. An ID is what `enqueue` returned."""


def takes_over(admin: "Admin", command: click.Command, id_: str | None, as_json: bool) -> bool:
    """Run this command in place of one for events, if the id is that of a task."""
    try:
        admin.tasks.get(id_ or "")
    except NotFound:
        return False
    click.get_current_context().invoke(command, task_id=id_, tenant=admin.tenant, as_json=as_json)
    return True


def _row(one: "TaskInfo") -> list[object]:
    state, error = output.state(one.state), one.error and one.error[:80]
    return [one.tenant, one.created_at, one.id, one.name, state, one.attempts, error]


@task.command("list")
@click.option("--state", type=click.Choice(STATES), help="Only tasks in this state.")
@click.option("--name", help="Only tasks of this name.")
@paging
@any_tenant
def list_(limit: int, cursor: str | None, tenant: str, as_json: bool, **wanted: Any) -> None:
    """List tasks, newest first."""
    with managing(tenant) as admin:
        found, cursor = first(limit, admin.tasks.list, cursor, wanted)
    output.page(found, cursor, _COLUMNS, _row, as_json, empty="No task matches.")


@task.command()
@_task_id
@any_tenant
def show(task_id: str, tenant: str, as_json: bool) -> None:
    """Show a task with its steps, its attempts and their tracebacks."""
    with managing(tenant) as admin:
        found = admin.tasks.get(task_id)
    if as_json:
        output.emit(found)
        return
    facts: dict[str, object] = {"Task": found.id, "Name": found.name, "Queue": found.queue}
    facts |= {"State": output.state(found.state), "Error": found.error, "Due": found.due_at}
    output.facts(facts | {"Ordering key": found.ordering_key, "Finished": found.finished_at})
    if len(found.steps) > 1:
        output.say()
        output.table(_COLUMNS, map(_row, found.steps))
    for attempt in reversed(found.history):
        output.say()
        outcome = attempt.error or output.state(attempt.outcome)
        output.say(attempt.started_at, f" on {attempt.worker}: ", outcome)
        if attempt.response:
            output.block(attempt.response)


@task.command()
@_task_id
@any_tenant
def cancel(task_id: str, tenant: str, as_json: bool) -> None:
    """Cancel a task that has not begun, with its further steps."""
    with managing(tenant) as admin:
        output.result(admin.tasks.cancel(task_id), "Cancelled the task.", as_json)


@task.command()
@_task_id
@any_tenant
def retry(task_id: str, tenant: str, as_json: bool) -> None:
    """Run a failed or cancelled task again, or one that waits for a retry now."""
    with managing(tenant) as admin:
        output.result(admin.tasks.retry(task_id), "The task will run again.", as_json)


@task.command()
@click.argument("name")
@json_option
def pause(name: str, as_json: bool) -> None:
    """Hold all tasks of this name. Those that are running finish."""
    with managing(EVERY_TENANT) as admin:
        admin.tasks.pause(name)
    output.result({"name": name, "paused": True}, f"Paused {name}.", as_json)


@task.command()
@click.argument("name")
@json_option
def resume(name: str, as_json: bool) -> None:
    """Let the tasks of this name run again."""
    with managing(EVERY_TENANT) as admin:
        admin.tasks.resume(name)
    output.result({"name": name, "paused": False}, f"Resumed {name}.", as_json)
