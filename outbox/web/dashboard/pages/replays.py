"""Replaying, cancelling and discarding: one, those that were selected, or all that match.

A button names the status or the time that its page showed. So a stale page, or a second click,
cannot repeat what has been delivered since, or take in what has failed since.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from starlette.responses import Response

from outbox.errors import Conflict, Forbidden, InvalidInput, NotFound
from outbox.manage.paging import MAX_LIMIT
from outbox.manage.views import DeliveryInfo, Discarded, Replayed
from outbox.model.fields import read_time
from outbox.model.names import Status
from outbox.web.dashboard.notes import BulkAction, Note, tally
from outbox.web.dashboard.page_request import PageRequest
from outbox.web.dashboard.pages.deliveries import chosen_endpoint

# A request must end before a proxy gives up on it.
BULK_SECONDS = 20

_FILTERS = ("status", "endpoint", "routing_key", "notices", "since", "until")


def replay_event(request: PageRequest) -> Response:
    ref = request.path("ref")
    action, result = _replay_event(request, ref)
    return request.done(tally(action, *astuple(result)), request.links.to("events", ref))


def replay_events(request: PageRequest) -> Response:
    return _each_selected(request, "events", partial(_replay_event, request))


def replay_delivery(request: PageRequest) -> Response:
    seen = _as_seen(request)
    # One that was sent again may have ended as before. Only its count of attempts shows that.
    if seen.finished_at and request.form.get("attempts") != str(seen.attempts):
        raise Conflict("it has been sent again since that page was shown: look at it again")
    request.admin.deliveries.replay(seen.id, force=bool(request.form.get("force")))
    is_early = seen.status is Status.PENDING
    note = "The retry was brought forward." if is_early else tally("replayed", 1)
    return request.done(note, request.links.to("deliveries", seen.id))


def replay_deliveries(request: PageRequest) -> Response:
    def replay(delivery_id: str) -> tuple[BulkAction, Replayed]:
        _require(request.admin.deliveries.get(delivery_id).status, Status.FAILED)
        request.admin.deliveries.replay(delivery_id)
        return "replayed", Replayed(1)

    return _each_selected(request, "deliveries", replay)


def cancel_delivery(request: PageRequest) -> Response:
    seen = _as_seen(request)
    request.admin.deliveries.cancel(seen.id)
    skipped = "The delivery is skipped, so later events with its ordering key go ahead."
    note = skipped if seen.blocks_key else "The delivery is cancelled."
    return request.done(note, request.links.to("deliveries", seen.id))


def confirm_matching(request: PageRequest) -> Response:
    (admin, endpoint), period = chosen_endpoint(request), request.period()
    if is_unrouted := _is_unrouted(request):
        preview = admin.events.preview_unrouted(**_unrouted_filter(request), **period)
    else:
        preview = admin.deliveries.preview_replay(endpoint=endpoint, **period)
    return _question(request, "replay", admin.tenant, unrouted=is_unrouted, preview=preview)


def replay_matching(request: PageRequest) -> Response:
    admin, endpoint = chosen_endpoint(request)
    if _is_unrouted(request):
        reroute = partial(admin.events.replay_unrouted, **_unrouted_filter(request))
        return _in_bulk(request, "events", "rerouted", reroute)
    cancelled = "cancelled" in request.form
    replay = partial(
        admin.deliveries.replay_matching, endpoint=endpoint, include_cancelled=cancelled
    )
    return _in_bulk(request, "deliveries", "replayed", replay)


def confirm_discarding(request: PageRequest) -> Response:
    if not request.is_administrator:
        raise Forbidden("only the administrator may discard events")
    wanted: dict[str, Any] = request.period() | {"routing_key": request.trimmed("routing_key")}
    found = request.admin.events.list(status=Status.FAILED, limit=MAX_LIMIT, **wanted)
    return _question(request, "discard", request.admin.tenant, found=found)


def discard_matching(request: PageRequest) -> Response:
    key, asked_at = request.trimmed("routing_key"), time_of_question(request)
    discard = partial(request.admin.events.discard_failed, routing_key=key, failed_before=asked_at)
    return _in_bulk(request, "events", "discarded", discard)


def _question(request: PageRequest, template: str, tenant: str, **context: Any) -> Response:
    asked_at = request.now + timedelta(milliseconds=1)
    context |= {"period": request.period(), "asked_at": asked_at.isoformat()}
    return request.page(template, filters=request.filters(*_FILTERS), tenant=tenant, **context)


def time_of_question(request: PageRequest) -> datetime | None:
    return read_time("the time of the question", request.form.get("asked_at"))


def _in_bulk(
    request: PageRequest, listing: str, action: BulkAction, act: Callable[..., Any]
) -> Response:
    period = request.period()
    period["until"] = min(filter(None, (period["until"], time_of_question(request))), default=None)
    url = request.links.to(listing, **request.filters(*_FILTERS))
    return request.done(in_time(action, partial(act, **period)), url)


def in_time(action: BulkAction, *acts: Callable[..., Any]) -> Note:
    """Run bulk actions until time is up, and say how many were done and skipped."""
    deadline, results, out_of_time = time.monotonic() + BULK_SECONDS, [], False

    def progress(so_far: Replayed | Discarded) -> None:
        if time.monotonic() >= deadline:
            raise _OutOfTime(so_far)

    try:
        for act in acts:
            results.append(act(progress=progress))
    except _OutOfTime as stop:
        results.append(stop.args[0])
        out_of_time = True
    done, skipped = map(sum, zip(*map(astuple, results), strict=True))
    return tally(action, done, skipped, out_of_time=out_of_time)


class _OutOfTime(Exception):
    """Stops a bulk action. The argument is the count so far."""


def _unrouted_filter(request: PageRequest) -> dict[str, Any]:
    """Match what the list of events shows for the same query."""
    key = request.trimmed("routing_key")
    return {
        "routing_key": key,
        "notices": bool(key or request.query("notices")),
        "only_bound": True,
    }


def _is_unrouted(request: PageRequest) -> bool:
    """A filter that would be ignored is refused, since the replay would be wider than asked."""
    foreign = {"FAILED": "routing_key", "UNROUTED": "endpoint"}
    status = request.query("status") or ""
    if status not in foreign or request.query(foreign[status]):
        raise InvalidInput(
            "replay either FAILED deliveries, by endpoint and period, or UNROUTED events, by "
            "routing key and period"
        )
    return status == Status.UNROUTED


def _replay_event(request: PageRequest, ref: str) -> tuple[BulkAction, Replayed]:
    events = request.admin.events
    is_unrouted = events.get(ref=ref).status is Status.UNROUTED
    return "rerouted" if is_unrouted else "replayed", events.replay(
        ref=ref, only_bound=True, repeat=False
    )


def _as_seen(request: PageRequest) -> DeliveryInfo:
    delivery = request.admin.deliveries.get(request.path("id"))
    _require(delivery.status, request.form.get("status", ""))
    return delivery


def _require(status: Status, expected: str) -> None:
    if status != expected:
        raise Conflict(f"it has become {status} since that page was shown: look at it again")


def _each_selected(
    request: PageRequest, listing: str, replay: Callable[[str], tuple[BulkAction, Replayed]]
) -> Response:
    selected, results = dict.fromkeys(request.form.getlist("selected")), []
    if not selected:
        raise InvalidInput(f"no {listing} were selected: select those to replay")
    for name in selected:
        with suppress(Conflict, Forbidden, InvalidInput, NotFound):
            results.append(replay(name))
    count = sum(result.replayed > 0 for _, result in results)
    all_rerouted = {action for action, _ in results} == {"rerouted"}
    note = tally("rerouted" if all_rerouted else "replayed", count, len(selected) - count)
    return request.done(note, request.links.to(listing))
