"""The count of failed deliveries that the pages show in red."""

from collections.abc import Iterable, Mapping

from outbox.manage import Admin
from outbox.manage.views import EndpointInfo
from outbox.store.monitoring.backlog import Backlog, Count

MOST_EXAMINED = 1000
MOST_EXAMINED_IN_A_LIST = 200


def awaiting_replay(
    admin: Admin, failed: Count, endpoint: str | None = None, cap: int = MOST_EXAMINED
) -> Count:
    """Leave out of `failed` those that were cancelled or can never be sent, so it can reach 0.

    With more than `cap` failed deliveries, all of them count.
    """
    if not failed or failed.value > cap:
        return failed
    preview = admin.deliveries.preview_replay(endpoint=endpoint, cap=cap)
    return Count(preview.replayable + preview.forbidden) if preview.is_exact else failed


def awaiting_replay_at(
    admin: Admin, endpoints: Iterable[EndpointInfo], backlogs: Mapping[str, Backlog]
) -> dict[str, Count]:
    """Count for each endpoint of a page, by its id."""
    return {
        one.id: awaiting_replay(
            admin.for_tenant(one.tenant), backlogs[one.id].failed, one.name, MOST_EXAMINED_IN_A_LIST
        )
        for one in endpoints
    }
