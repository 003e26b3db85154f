"""Where the Celery tasks of `Outbox.enqueue` are kept, apart from every tenant's events.

Such an event names code to run, so nothing but `enqueue` may write one.
"""

TASKS_TENANT = "outbox.tasks"
TASKS_EXCHANGE = "outbox.tasks"
TASKS_ENDPOINT = "celery"
# A worker that has the application's Celery app lists this handler in its heartbeat.
TASKS_HANDLER = f"{TASKS_TENANT}:{TASKS_ENDPOINT}"
