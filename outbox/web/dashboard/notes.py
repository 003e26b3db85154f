"""What the next page says about an action. A cookie carries its name and counts, never text."""

import re

_NOTES = {
    "replayed": "Queued to be sent again: {count}.",
    "replayed_part": (
        "Queued to be sent again: {count}. Time ran out: replay once more for any that remain."
    ),
    "rerouted": "Queued to be routed again: {count}.",
    "rerouted_part": (
        "Queued to be routed again: {count}. Time ran out: narrow the period for any that remain."
    ),
    "hastened": "The retry is due now.",
    "cancelled": "The delivery is cancelled.",
    "paused": "The endpoint is paused. Its deliveries are held until you resume it.",
    "resumed": "The endpoint is resumed. Its held deliveries follow at its own pace.",
    "tested": "The test event is published. This is its page.",
    "saved": "The changes are saved.",
    "unchanged": "You changed nothing, so nothing was saved.",
    "bound": "The binding is added. It routes the events that are published from now on.",
    "unbound": "The binding is removed.",
    "backfilling": "The backfill has begun. This page shows its progress.",
    "sent_test": "The test event is on its way. It shows among the deliveries below.",
    "source_deleted": "The source is deleted.",
    "deleted": "The endpoint is deleted.",
}
_SKIPPED = " Skipped: {skipped}, which had nothing to replay or cannot be replayed."


def write_note(name: str, count: int = 0, skipped: int = 0) -> str:
    return f"{name}.{count}.{skipped}"


def read_note(cookie: str) -> str | None:
    match = re.fullmatch(r"(\w+)\.([0-9]{1,12})\.([0-9]{1,12})", cookie)
    if not match or match[1] not in _NOTES:
        return None
    count, skipped = int(match[2]), int(match[3])
    text = _NOTES[match[1]] + (_SKIPPED if skipped else "")
    return text.format(count=f"{count:,}", skipped=f"{skipped:,}")
