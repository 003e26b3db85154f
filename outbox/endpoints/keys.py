"""An endpoint's keys, newest first. Each older one works `until` a Unix time."""

from datetime import UTC, datetime
from typing import Any

MAX_OLD_KEYS = 4

Keys = list[dict[str, Any]]


def rotated_keys(keys: Keys, new: str, overlap_until: datetime) -> Keys:
    until = overlap_until.replace(tzinfo=overlap_until.tzinfo or UTC).timestamp()
    old = [
        {"key": entry["key"], "until": min(entry.get("until", until), until)}
        for entry in keys
        if entry["key"] != new
    ]
    return [{"key": new}, *old[:MAX_OLD_KEYS]]


def shown_overlap(keys: Keys) -> dict[str, Any]:
    if len(keys) == 1:
        return {}
    return {"overlapUntil": datetime.fromtimestamp(keys[1]["until"], UTC).isoformat()}
