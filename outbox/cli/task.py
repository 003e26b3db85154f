"""`outbox task`."""

from typing import TYPE_CHECKING, Any

import click

from outbox.cli import flags, output
from outbox.cli.session import admin, first_items
from outbox.errors import NotFound
from outbox.model.tasks import STATES

if TYPE_CHECKING:
    from outbox.manage.views import TaskInfo

_task_id = click.argument("task_id", metavar="ID")


@click.group()
def task() -> None:
    """Manage enqueued Celery tasks. An ID is what `enqueue` returned."""


def run_if_task(command: click.Command, id_: str | None) -> bool:
    """Run this command in place of one for events, if the id is that of a task."""
    try:
        admin().tasks.get(id_ or "")
    except NotFound:
        return False
    click.get_current_context().invoke(command, task_id=id_)
    return True


def _row(one: "TaskInfo") -> output.Row:
    return {
        "Tenant": one.tenant,
        "Time": one.created_at,
        "Id": one.id,
        "Name": one.name,
        "State": output.state(one.state),
        ">Attempts": one.attempts,
        "Error": output.shortened(one.error),
    }


@task.command("list")
@click.option("--state", type=click.Choice(STATES), help="Only tasks in this state.")
@click.option("--name", help="Only tasks of this name.")
@flags.paging
@flags.any_tenant
def list_(**wanted: Any) -> None:
    """List tasks, newest first."""
    output.listing(first_items(admin().tasks.list, **wanted), _row, empty="No task matches.")


@task.command()
@_task_id
@flags.any_tenant
def show(task_id: str) -> None:
    """Show a task with its steps, its attempts and their tracebacks."""
    found = admin().tasks.get(task_id)
    if output.printed_as_json(found):
        return
    facts: dict[str, object] = {"Task": found.id, "Name": found.name, "Queue": found.queue}
    facts |= {"State": output.state(found.state), "Error": found.error, "Due": found.due_at}
    output.facts(facts | {"Ordering key": found.ordering_key, "Finished": found.finished_at})
    if len(found.steps) > 1:
        output.say()
        output.table(map(_row, found.steps))
    for attempt in reversed(found.history):
        output.say()
        outcome = attempt.error or output.state(attempt.outcome)
        output.say(attempt.started_at, f" on {attempt.worker}: ", outcome)
        if attempt.response:
            output.block(attempt.response)


@task.command()
@_task_id
@flags.any_tenant
def cancel(task_id: str) -> None:
    """Cancel a task that has not begun, with its further steps."""
    output.result(admin().tasks.cancel(task_id), "Cancelled the task.")


@task.command()
@_task_id
@flags.any_tenant
def retry(task_id: str) -> None:
    """Run a failed or cancelled task again, or one that waits for a retry now."""
    output.result(admin().tasks.retry(task_id), "The task will run again.")


@task.command()
@click.argument("name")
@flags.json
def pause(name: str) -> None:
    """Hold all tasks of this name. Those that are running finish."""
    admin().tasks.pause(name)
    output.result({"name": name, "paused": True}, f"Paused {name}.")


@task.command()
@click.argument("name")
@flags.json
def resume(name: str) -> None:
    """Let the tasks of this name run again."""
    admin().tasks.resume(name)
    output.result({"name": name, "paused": False}, f"Resumed {name}.")
