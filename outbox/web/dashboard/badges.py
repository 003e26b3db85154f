"""The label and colour that show the status of an event, delivery, attempt or endpoint."""

from typing import Literal, NamedTuple

from outbox.manage.views import AttemptInfo, DeliveryInfo, EndpointInfo, EventInfo
from outbox.model.delivery import Reason
from outbox.model.names import Status

Tone = Literal["good", "bad", "warn", "info", "idle"]


class Badge(NamedTuple):
    label: str
    tone: Tone


EVENT_BADGES = {
    Status.PENDING: Badge("Pending", "info"),
    Status.CLAIMED: Badge("Routing", "info"),
    Status.ROUTED: Badge("Under way", "info"),
    Status.DONE: Badge("Delivered", "good"),
    Status.FAILED: Badge("Failed", "bad"),
    Status.UNROUTED: Badge("Unrouted", "warn"),
}
DELIVERY_BADGES = {
    Status.PENDING: Badge("Waiting", "info"),
    Status.CLAIMED: Badge("Sending", "info"),
    Status.DONE: Badge("Delivered", "good"),
    Status.FAILED: Badge("Failed", "bad"),
}
TASK_BADGES = {
    "scheduled": Badge("Scheduled", "idle"),
    "waiting": Badge("Waiting", "info"),
    "running": Badge("Running", "info"),
    "succeeded": Badge("Succeeded", "good"),
    "failed": Badge("Failed", "bad"),
    "cancelled": Badge("Cancelled", "idle"),
}
WAITING_BADGES = {
    "held": Badge("Held", "warn"),
    "behind_key": Badge("In line", "warn"),
    "retry": Badge("Retrying", "warn"),
    "not_before": Badge("Scheduled", "idle"),
    "ready": Badge("Due", "info"),
}


def event_badge(event: EventInfo) -> Badge:
    if event.status is Status.UNROUTED and event.filtered_by:
        return Badge("Filtered out", "idle")
    return EVENT_BADGES[event.status]


def delivery_badge(delivery: DeliveryInfo) -> Badge:
    if delivery.reason == Reason.CANCELLED:
        return Badge("Cancelled", "idle")
    return (
        WAITING_BADGES[delivery.waiting] if delivery.waiting else DELIVERY_BADGES[delivery.status]
    )


def attempt_badge(attempt: AttemptInfo) -> Badge:
    tones: dict[str, Tone] = {"succeeded": "good", "interrupted": "warn", "unavailable": "warn"}
    label = f"HTTP {attempt.status_code}" if attempt.status_code else attempt.outcome.capitalize()
    return Badge(label, tones.get(attempt.outcome, "bad"))


def endpoint_badge(endpoint: EndpointInfo) -> Badge:
    tones: dict[str, Tone] = {"healthy": "good", "paused": "idle"}
    tones |= dict.fromkeys(("down", "unsupported", "disabled"), "bad")
    return Badge(endpoint.health.replace("_", " ").capitalize(), tones.get(endpoint.health, "warn"))
