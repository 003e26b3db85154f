"""`celery -A tasks` is `celery -A outbox`, unless the application has a `tasks` of its own."""

from outbox.entry_points import step_aside

if not step_aside(__name__):
    from outbox.celery.ready_made import app

    deliver, poll, recover = (app.tasks[f"outbox.{n}"] for n in ("deliver", "poll", "recover"))

__all__ = ["app", "deliver", "poll", "recover"]
