"""The kind `task`, and the options that a task declares with `@app.task(outbox={...})`."""

from typing import Any, NamedTuple

from outbox.endpoints.kinds import Spec
from outbox.errors import ConfigurationError, InvalidInput
from outbox.model.endpoint import MAX_CONCURRENCY, check_limits

TASK = Spec(
    summary="a Celery task",
    describe=lambda shown: f"Task {shown['task']} on the queue {shown['queue']}",
)


class TaskOptions(NamedTuple):
    max_concurrency: int = MAX_CONCURRENCY
    rate_limit: float | None = None
    rerun: bool = True


def options_of(task: Any) -> TaskOptions:
    given = getattr(task, "outbox", None) or {}
    try:
        if not isinstance(given, dict) or given.keys() - TaskOptions._fields:
            raise InvalidInput(f"give a dict with any of {', '.join(TaskOptions._fields)}")
        options = TaskOptions(**given)
        check_limits(options.max_concurrency, options.rate_limit)
        if not isinstance(options.rerun, bool):
            raise InvalidInput("rerun must be True or False")
    except InvalidInput as error:
        raise ConfigurationError(f"the task {task.name} has outbox={given!r}: {error}") from None
    return options
