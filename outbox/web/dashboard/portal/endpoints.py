"""A customer's endpoints: the list, one endpoint's page, its secret and its tests."""

from functools import partial

from starlette.responses import Response

from outbox.manage.paging import every_item
from outbox.model.names import Status
from outbox.web.dashboard.notes import Note
from outbox.web.dashboard.pages import replays
from outbox.web.dashboard.pages.endpoints import (
    LATEST_DELIVERIES,
    activity,
    back_to_endpoint,
    listed,
)
from outbox.web.dashboard.portal.event_types import subscriptions
from outbox.web.dashboard.portal.request import PortalRequest


def show(request: PortalRequest) -> Response:
    latest = request.admin.deliveries.list(limit=LATEST_DELIVERIES).items
    return request.page("endpoints", deliveries=latest, **listed(request))


def show_one(request: PortalRequest) -> Response:
    admin = request.admin
    endpoint = admin.endpoints.get(request.name)
    subscribed = subscriptions(admin, endpoint.name)
    keys, event_types = {one.key for one in subscribed}, every_item(admin.event_types.list)
    examples = [one.routing_key for one in event_types if one.example is not None]
    examples.sort(key=lambda name: name not in keys)
    return request.page(
        "endpoint",
        subscriptions=subscribed,
        examples=examples,
        locked=request.locked_fields(endpoint),
        **activity(request, endpoint),
    )


def send_test(request: PortalRequest) -> Response:
    event_type = request.form.get("event_type") or None
    request.admin.endpoints.send_test(request.name, event_type=event_type)
    text = "The test event is on its way. It shows among the deliveries below."
    return back_to_endpoint(request, Note(text, only_while="active"))


def resend(request: PortalRequest) -> Response:
    """Send all that failed or wait for a retry, for a customer who has mended their server."""
    admin, name = request.admin, request.name
    replay = partial(admin.deliveries.replay_matching, endpoint=name)
    # The failed ones are older, so they go first, and are in line before the endpoint opens.
    steps = (
        partial(replay, status=Status.FAILED, until=replays.time_of_question(request)),
        partial(replay, status=Status.PENDING),
    )
    note = replays.in_time("replayed", *steps)
    if admin.endpoints.get(name).held:
        admin.endpoints.resume(name)
    return back_to_endpoint(request, note)
