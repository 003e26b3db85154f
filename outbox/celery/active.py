"""Adds the deliveries in flight to `celery inspect active`, which knows only Celery's pool."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from celery.worker import control

from outbox.celery.transport.publisher import DELIVER_TASK
from outbox.model.delivery import Claim

Row = dict[str, Any]


def show_as_active(deliveries: Callable[[], list[Row]]) -> None:
    def active(state: Any, **options: Any) -> list[Row]:
        """List the tasks that are being executed."""
        return [*control.active(state, **options), *deliveries()]

    control.inspect_command(alias="dump_active")(active)


def as_rows(claims: Iterable[Claim], hostname: str) -> list[Row]:
    """Describe each claim with the fields that Celery gives a task."""
    return [
        {
            "id": claim.task_id,
            "name": DELIVER_TASK,
            "type": DELIVER_TASK,
            "args": [claim.event_id, claim.delivery_id],
            "kwargs": {},
            "hostname": hostname,
            "time_start": None,
            "acknowledged": True,
            "delivery_info": {},
            "worker_pid": os.getpid(),
        }
        for claim in claims
    ]
