"""What the next page says about an action. A cookie carries its name and counts, never text."""

import re

from outbox.web.dashboard.badges import Badge

_OUT_OF_TIME = " Time ran out: do it once more for any that remain."
# Each has what it says of those that it counts, if there are any, and of those that it skipped.
_COUNTING = {
    "replayed": ("Queued to be sent again", "which had nothing to replay or cannot be replayed"),
    "rerouted": ("Queued to be routed again", "which no binding matches or which cannot be sent"),
    "discarded": ("Discarded", "which block an ordering key or are being replayed"),
}
_NOTES = {
    "hastened": "The retry was brought forward.",
    "cancelled": "The delivery is cancelled.",
    "released": "The delivery is skipped, so later events with its ordering key go ahead.",
    "paused": "The endpoint is paused. Its deliveries are held until you resume it.",
    "resumed": "The endpoint is resumed. Its held deliveries follow at its own pace.",
    "tested": "The test event is published. This is its page.",
    "task_cancelled": "The task is cancelled.",
    "task_retried": "The task will run again.",
    "tasks_paused": "Tasks of that name are held until you resume them.",
    "tasks_resumed": "Tasks of that name run again.",
    "saved": "The changes are saved.",
    "unchanged": "You changed nothing, so nothing was saved.",
    "bound": "The binding is added. It routes the events that are published from now on.",
    "unbound": "The binding is removed.",
    "backfilling": "The backfill has begun. This page shows its progress.",
    "sent_test": "The test event is on its way. It shows among the deliveries below.",
    "source_deleted": "The source is deleted.",
    "deleted": "The endpoint is deleted.",
    "erased": "The payload is erased.",
    "revoked": "It is revoked, and has stopped working.",
    "type_saved": "The event type is saved.",
    "type_deleted": "The event type is deleted.",
}
# These would contradict the page of an endpoint that has come into another state meanwhile.
_ONLY_WHILE = {"paused": "paused", "resumed": "active", "sent_test": "active"}


def write_note(name: str, count: int = 0, skipped: int = 0) -> str:
    """The name of a counting note ends in `_part` if its action ran out of time."""
    return f"{name}.{count}.{skipped}"


def read_note(cookie: str, endpoint_state: str | None) -> Badge | None:
    match = re.fullmatch(r"(\w+?)(_part)?\.([0-9]{1,12})\.([0-9]{1,12})", cookie)
    if not match or endpoint_state not in (None, _ONLY_WHILE.get(match[1], endpoint_state)):
        return None
    name, is_part, count, skipped = match[1], match[2], int(match[3]), int(match[4])
    if name not in _COUNTING:
        return Badge(_NOTES[name], "good") if name in _NOTES else None
    done, why = _COUNTING[name]
    text = f"{done}: {count:,}." if count else "Nothing was changed."
    text += f" Skipped: {skipped:,}, {why}." * bool(skipped) + _OUT_OF_TIME * bool(is_part)
    return Badge(text, "info" if count and not (skipped or is_part) else "warn")
