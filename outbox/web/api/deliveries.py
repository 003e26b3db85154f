"""Deliveries and their attempts."""

from typing import Annotated, Literal

from fastapi import Query

from outbox.manage.views import AttemptInfo, DeliveryInfo, Page, Replayed
from outbox.web.api.common import Body, Force, Key, Name, Paging, Since, Until, json_router
from outbox.web.route import CallersAdmin

router = json_router("deliveries")


class Matching(Body):
    """Which deliveries to replay. PENDING means those that wait for a retry."""

    status: Literal["FAILED", "DONE", "PENDING"] = "FAILED"
    endpoint: Name | None = None
    since: Since = None
    until: Until = None
    force: bool = False
    include_cancelled: bool = False


@router.get("/deliveries")
def list_deliveries(
    admin: CallersAdmin,
    page: Paging,
    status: Literal["PENDING", "CLAIMED", "DONE", "FAILED"] | None = None,
    endpoint: Name | None = None,
    event_id: Annotated[Key | None, Query(alias="eventId")] = None,
    since: Since = None,
    until: Until = None,
) -> Page[DeliveryInfo]:
    """The newest come first."""
    return admin.deliveries.list(
        status=status, endpoint=endpoint, event_id=event_id, since=since, until=until, **page
    )


@router.get("/deliveries/{id}")
def get_delivery(id: str, admin: CallersAdmin) -> DeliveryInfo:
    return admin.deliveries.get(id)


@router.get("/deliveries/{id}/attempts")
def list_attempts(id: str, admin: CallersAdmin, page: Paging) -> Page[AttemptInfo]:
    """The newest come first."""
    return admin.deliveries.attempts(id, **page)


@router.post("/deliveries/{id}/replay")
def replay_delivery(id: str, admin: CallersAdmin, force: Force = False) -> DeliveryInfo:
    """Send a finished delivery again, or one that waits for a retry now."""
    return admin.deliveries.replay(id, force=force)


@router.post("/deliveries/{id}/cancel")
def cancel_delivery(id: str, admin: CallersAdmin) -> DeliveryInfo:
    """Fail a waiting delivery, or let a FAILED one stop blocking its ordering key."""
    return admin.deliveries.cancel(id)


@router.post("/delivery-replays")
def replay_deliveries(wanted: Matching, admin: CallersAdmin) -> Replayed:
    """Replay all that match, however many. It answers once all are reopened."""
    return admin.deliveries.replay_matching(**dict(wanted))
