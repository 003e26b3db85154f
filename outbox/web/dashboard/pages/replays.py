"""Replays of one delivery or event, of those that were selected, or of all that match.

A button names the status that its page showed. So a stale page, or a second click, cannot repeat
what has been delivered since.
"""

import time
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from outbox.errors import Conflict, Forbidden, InvalidInput, NotFound
from outbox.manage.views import DeliveryInfo, Replayed
from outbox.model.names import Status
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.deliveries import chosen_endpoint

# A request must end before a proxy gives up on it.
BULK_SECONDS = 20

_FILTERS = ("status", "endpoint", "routing_key", "notices", "since", "until")


class _OutOfTime(Exception):
    def __init__(self, so_far: Replayed) -> None:
        self.so_far = so_far


def replay_event(request: PageRequest) -> Response:
    ref = request.path("ref")
    status, result = _replay_event(request, ref)
    note = "rerouted" if status is Status.UNROUTED else "replayed"
    return request.redirect(request.links.to("events", ref), note, result.replayed, result.skipped)


def replay_events(request: PageRequest) -> Response:
    return _each_selected(request, "events", lambda ref: _replay_event(request, ref))


def replay_delivery(request: PageRequest) -> Response:
    seen = _as_seen(request)
    request.admin.deliveries.replay(seen.id, force=bool(request.form.get("force")))
    note = "hastened" if seen.status is Status.PENDING else "replayed"
    return request.redirect(request.back(request.links.to("deliveries", seen.id)), note, 1)


def replay_deliveries(request: PageRequest) -> Response:
    def replay(delivery_id: str) -> None:
        _require(request.admin.deliveries.get(delivery_id).status, Status.FAILED)
        request.admin.deliveries.replay(delivery_id)

    return _each_selected(request, "deliveries", replay)


def cancel_delivery(request: PageRequest) -> Response:
    seen = _as_seen(request)
    request.admin.deliveries.cancel(seen.id)
    return request.redirect(request.back(request.links.to("deliveries", seen.id)), "cancelled")


def confirm_matching(request: PageRequest) -> Response:
    (admin, endpoint), period = chosen_endpoint(request), request.period()
    status = _bulk_status(request)
    preview = (
        admin.events.preview_unrouted(**_unrouted_filter(request), **period)
        if status is Status.UNROUTED
        else admin.deliveries.preview_replay(endpoint=endpoint, **period)
    )
    filters = {name: request.query(name) for name in _FILTERS}
    return request.page(
        "replay",
        status=status,
        preview=preview,
        filters=filters,
        period=period,
        tenant=admin.tenant,
    )


def replay_matching(request: PageRequest) -> Response:
    (admin, endpoint), period = chosen_endpoint(request), request.period()
    status = _bulk_status(request)
    listing, note = (
        ("events", "rerouted") if status is Status.UNROUTED else ("deliveries", "replayed")
    )
    deadline = time.monotonic() + BULK_SECONDS

    def progress(so_far: Replayed) -> None:
        if time.monotonic() >= deadline:
            raise _OutOfTime(so_far)

    try:
        if status is Status.UNROUTED:
            result = admin.events.replay_unrouted(
                progress=progress, **_unrouted_filter(request), **period
            )
        else:
            result = admin.deliveries.replay_matching(
                endpoint=endpoint,
                include_cancelled="cancelled" in request.form,
                progress=progress,
                **period,
            )
    except _OutOfTime as stop:
        result, note = stop.so_far, f"{note}_part"
    url = request.links.to(listing, **{name: request.query(name) for name in _FILTERS})
    return request.redirect(url, note, result.replayed, result.skipped)


def _unrouted_filter(request: PageRequest) -> dict[str, Any]:
    """Match what the list of events shows for the same query."""
    key = (request.query("routing_key") or "").strip() or None
    return {"routing_key": key, "notices": bool(key or request.query("notices"))}


def _bulk_status(request: PageRequest) -> Status:
    """A filter that would be ignored is refused, since the replay would be wider than asked."""
    foreign = {"FAILED": "routing_key", "UNROUTED": "endpoint"}
    status = request.query("status") or ""
    if status not in foreign or request.query(foreign[status]):
        raise InvalidInput(
            "replay either FAILED deliveries, by endpoint and period, or UNROUTED events, by "
            "routing key and period"
        )
    return Status(status)


def _replay_event(request: PageRequest, ref: str) -> tuple[Status, Replayed]:
    status = request.admin.events.get(ref=ref).status
    _require(status, Status.FAILED, Status.UNROUTED)
    return status, request.admin.events.replay(ref=ref)


def _as_seen(request: PageRequest) -> DeliveryInfo:
    delivery = request.admin.deliveries.get(request.path("id"))
    _require(delivery.status, request.form.get("status", ""))
    # A repeat ends as DONE again, and only its count of attempts shows that it happened.
    if delivery.status is Status.DONE and request.form.get("attempts") != str(delivery.attempts):
        raise Conflict("it has been sent again since that page was shown: look at it again")
    return delivery


def _require(status: Status, *expected: str) -> None:
    if status not in expected:
        raise Conflict(f"it has become {status} since that page was shown: look at it again")


def _each_selected(request: PageRequest, listing: str, replay: Callable[[str], object]) -> Response:
    selected = dict.fromkeys(request.form.getlist("selected"))
    if not selected:
        raise InvalidInput(f"no {listing} were selected: select those to replay")
    skipped = 0
    for name in selected:
        try:
            replay(name)
        except (Conflict, Forbidden, InvalidInput, NotFound):
            skipped += 1
    url = request.back(request.links.to(listing))
    return request.redirect(url, "replayed", len(selected) - skipped, skipped)
