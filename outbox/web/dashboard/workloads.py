"""What waits for an endpoint, and what has failed there."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from outbox.manage import Admin
from outbox.manage.paging import every_item
from outbox.model.names import Status
from outbox.store.monitoring.backlog import Backlog, Count

MOST_EXAMINED = 1000
MOST_EXAMINED_IN_A_LIST = 200


@dataclass(frozen=True)
class Workload:
    """A page pays only for the counts that it shows. Without an endpoint they cover all."""

    admin: Admin
    backlog: Backlog
    endpoint: str | None = None
    most_examined: int = MOST_EXAMINED

    @cached_property
    def awaiting_replay(self) -> Count:
        """Count failed deliveries, without the cancelled and the unsendable, so as to reach 0."""
        failed, cap = self.backlog.failed, self.most_examined
        if not failed or failed.value > cap:
            return failed
        preview = self.admin.deliveries.preview_replay(endpoint=self.endpoint, cap=cap)
        return Count(preview.replayable + preview.forbidden) if preview.is_exact else failed

    def retrying(self, now: datetime) -> Count:
        """The backlog also counts events that are merely scheduled. Leave those out, if few."""
        if not self.backlog.scheduled or self.backlog.total.value > MOST_EXAMINED_IN_A_LIST:
            return self.backlog.scheduled
        waiting = every_item(
            self.admin.deliveries.list, status=Status.PENDING, endpoint=self.endpoint
        )
        return Count(sum(one.attempts > 0 and one.due_at > now for one in waiting if one.due_at))
