"""Pure functions that say why something has not arrived, and what can be done about it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from outbox.manage.event_views import SEE_DELIVERIES
from outbox.manage.views import DeliveryInfo, EndpointInfo, EventInfo
from outbox.model.delivery import Reason, is_transform_failure
from outbox.model.endpoint import EndpointHealth, Kind
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.ops.wording import counted
from outbox.web.dashboard.formats import relative, sentence, utc

Action = Literal["replay", "repeat", "retry", "resume", "release", "cancel"]

_ONLY_A_REPLAY = " Only a replay sends it again."


@dataclass(frozen=True, slots=True)
class Explanation:
    text: str
    actions: tuple[Action, ...] = ()  # The most useful action comes first.


def explain_event(event: EventInfo, *, has_deliveries: bool, stall: str | None) -> str | None:
    """Return None when the event's deliveries explain its status."""
    if event.status is Status.UNROUTED and event.erased_at:
        return "No endpoint took it. Its payload is erased, so it cannot be routed again."
    if event.status is Status.UNROUTED and event.exchange == SYSTEM_EXCHANGE:
        return (
            "This is one of the outbox's own notices, and no endpoint is bound to its key on "
            f"“{SYSTEM_EXCHANGE}”. That needs no mending unless you want such notices."
        )
    if event.status is Status.UNROUTED and event.filtered_by:
        return "Every endpoint that is bound to its routing key passed it over."
    if event.status is Status.UNROUTED:
        return (
            f"No binding on the exchange “{event.exchange}” matched its routing key "
            f"“{event.routing_key or ''}”, so it went nowhere. Bind an endpoint to that key, "
            "then route it again."
        )
    if event.status in (Status.PENDING, Status.CLAIMED):
        cause = f" {stall}" if stall else ""
        return f"It is stored safely, and waits to be routed to its endpoints.{cause}"
    if event.status is Status.FAILED and not has_deliveries and event.last_error == SEE_DELIVERIES:
        return "It failed at a destination that only the administrator sees, and can replay it to."
    if event.status is Status.FAILED and not has_deliveries:
        return "It was never sent, and cannot be replayed as it is. Publish a mended event."
    return None


def explain_delivery(
    delivery: DeliveryInfo, endpoint: EndpointInfo | None, stall: str | None, now: datetime
) -> Explanation:
    """`stall` says why the workers cannot send it, if they cannot."""
    if delivery.status is Status.DONE:
        return Explanation(f"Delivered {_at(delivery.finished_at, now)}.", ("repeat",))
    if delivery.status is Status.FAILED:
        return _failed(delivery)
    is_pulled = endpoint is not None and endpoint.kind == Kind.PULL
    if is_pulled and delivery.status is Status.CLAIMED:
        return Explanation("A consumer has fetched it, and has yet to acknowledge it.")
    if is_pulled and delivery.waiting == "ready":
        return Explanation("It waits for a consumer to fetch it.", ("cancel",))
    if delivery.status is Status.CLAIMED:
        return Explanation(stall or "It is being sent now.")
    if delivery.waiting == "held" and endpoint:
        return Explanation(f"Held. {explain_endpoint(endpoint, now)}", ("resume", "cancel"))
    if delivery.waiting == "behind_key":
        return Explanation(
            f"{_in_line(delivery)}, and follows once that has finished.", ("cancel",)
        )
    if delivery.waiting == "retry":
        text = f"The last attempt did not succeed. The retry is {_at(delivery.due_at, now)}."
        return Explanation(text, ("retry", "cancel"))
    if delivery.waiting == "not_before":
        text = f"It is scheduled, and is sent {_at(delivery.due_at, now)}."
        return Explanation(text, ("cancel",))
    return Explanation(stall or _due(delivery, endpoint), ("cancel",))


def explain_blocked(
    delivery: DeliveryInfo, blocker: DeliveryInfo, endpoint: EndpointInfo | None, now: datetime
) -> Explanation:
    """Explain a delivery that waits behind `blocker`, which no probe or resume gets it past."""
    if blocker.blocks_key:
        text = f"{_in_line(delivery)}, which has failed. Replay or skip that one to release this."
        return Explanation(text, ("cancel",))
    text = f"{_in_line(delivery)}, and follows once that has finished."
    if endpoint and endpoint.held:
        return Explanation(f"{text} {explain_endpoint(endpoint, now)}", ("resume", "cancel"))
    return Explanation(text, ("cancel",))


def after_erasure(explanation: Explanation) -> Explanation:
    """An event without its payload cannot be sent, but it can still release its ordering key."""
    text = explanation.text.removesuffix(_ONLY_A_REPLAY)
    actions = tuple(one for one in explanation.actions if one in ("release", "cancel"))
    return Explanation(f"{text} Its payload is erased, so it cannot be sent again.", actions)


def explain_endpoint(endpoint: EndpointInfo, now: datetime) -> str | None:
    """Return None for a healthy endpoint."""
    failures = f"The endpoint has failed {counted(endpoint.failures, 'attempt')} in a row"
    match endpoint.health:
        case EndpointHealth.HEALTHY:
            return None
        case EndpointHealth.PAUSED:
            return "The endpoint is paused. Nothing is sent to it until it is resumed."
        case EndpointHealth.DISABLED:
            because = f", because {endpoint.disabled_reason}" if endpoint.disabled_reason else ""
            return f"The endpoint was disabled{because}. Nothing is sent to it until it is resumed."
        case EndpointHealth.BACKING_OFF:
            return (
                "The endpoint asked for a break, with Retry-After. "
                f"Sending goes on {_at(endpoint.hold_until, now)}."
            )
        case EndpointHealth.DOWN:
            probe_at = endpoint.probe_at or now
            when = relative(probe_at, now) if probe_at > now else "as soon as a delivery is ready"
            return (
                f"{failures}, so it gets one probe at a time until one succeeds. "
                f"The next is sent {when}."
            )
        case EndpointHealth.REFUSING if is_transform_failure(endpoint.last_error):
            return (
                f"The endpoint's transform has failed on the last "
                f"{counted(endpoint.refusals, 'event')}, so they were not sent."
            )
        case EndpointHealth.REFUSING if endpoint.kind == Kind.PULL:
            return f"Its consumers have not acknowledged the last {endpoint.refusals:,} attempts."
        case EndpointHealth.REFUSING:
            return (
                f"The endpoint answers, but has refused the last "
                f"{counted(endpoint.refusals, 'attempt')}. Check that it verifies with the current "
                "secret, and that it accepts these events."
            )
        case EndpointHealth.UNSUPPORTED:
            cause = f" {sentence(endpoint.problem)}" if endpoint.problem else ""
            return f"The endpoint cannot be served as it is set up, so its deliveries wait.{cause}"
        case EndpointHealth.FAILING:
            return f"{failures}. Its deliveries are being retried."


def _in_line(delivery: DeliveryInfo) -> str:
    return f"It waits behind an earlier event with the ordering key “{delivery.ordering_key}”"


def _failed(delivery: DeliveryInfo) -> Explanation:
    reasons: dict[str | None, str] = {
        Reason.EXHAUSTED: f"Given up after {counted(delivery.failures, 'failed attempt')}.",
        Reason.CRASHED: "Given up, because the process that sent it crashed again and again.",
        Reason.REJECTED: "The endpoint rejected it for good, so it was not retried.",
        Reason.EXPIRED: "It expired before it could be delivered.",
        Reason.CANCELLED: "It was cancelled.",
    }
    text = reasons.get(delivery.reason, "It could not be sent.")
    if is_transform_failure(delivery.last_error):
        text = "The endpoint's transform failed on this event, so nothing was sent."
    if delivery.endpoint is None:
        return Explanation(f"{text} Its endpoint is deleted, so it cannot be replayed.")
    if delivery.blocks_key:
        text += f" Later events with the ordering key “{delivery.ordering_key}” wait behind it."
        return Explanation(text, ("replay", "release"))
    if delivery.reason == Reason.CANCELLED and not delivery.replayable:
        return Explanation(text)
    return Explanation(text + _ONLY_A_REPLAY, ("replay",))


def _due(delivery: DeliveryInfo, endpoint: EndpointInfo | None) -> str:
    if delivery.endpoint is None:
        return "Its endpoint is deleted, so it is about to end."
    if endpoint is None:
        return "It is due, and waits for its turn."
    rate = f" and {endpoint.rate_limit:g} a second" if endpoint.rate_limit else ""
    return (
        "It is due, and waits for its turn: "
        f"the endpoint takes {endpoint.max_concurrency:,} at once{rate}."
    )


def _at(time: datetime | None, now: datetime) -> str:
    if time is None:
        return "now"
    stamp = f"{time:%H:%M:%S} UTC" if time.date() == now.date() else utc(time)
    return f"{relative(time, now)}, at {stamp}"
