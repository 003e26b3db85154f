"""Running a tracked task in this very process, for `outbox.testing`."""

from celery.worker.request import Request

from outbox.endpoints.handler import celery_app
from outbox.endpoints.task.execution import Execution, celery_message
from outbox.model.delivery import Run
from outbox.model.reply import Outcome, Reply
from outbox.model.tasks import TaskMessage
from outbox.settings import Settings
from outbox.store import Store


def run_here(store: Store, settings: Settings, run: Run, payload: bytes) -> Reply:
    app, stored = celery_app.installed, TaskMessage.decode(payload)
    if stored.name not in app.tasks:
        return Reply(Outcome.UNAVAILABLE, f"the app has no task {stored.name}: import its module")
    task, message = app.tasks[stored.name], celery_message(run, stored, app)
    request = Request(message, app=app, task=task, hostname="drain")
    execution = Execution(store, settings, run, stored)
    return execution.trace(task, request.request_dict, message.payload)[1]
