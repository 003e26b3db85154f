"""Counts what happens in this process's elections, by lock name."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

log = logging.getLogger("outbox.leader")

MAX_NAMES = 1000
OTHER_NAMES = "(other)"

Kind = Literal[
    "attempt",
    "elected",
    "skipped",
    "failed",
    "lost",
    "ownership_change",
    "body_duration",
    "takeover_latency",
]


@dataclass(frozen=True)
class Happening:
    """What an observer is told. Only `body_duration` and `takeover_latency` have `seconds`."""

    name: str
    kind: Kind
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Totals:
    """One name's happenings, summed since the process started."""

    attempts: int = 0
    elected: int = 0
    skipped: int = 0
    failed: int = 0
    lost: int = 0
    ownership_changes: int = 0
    bodies: int = 0
    body_seconds: float = 0.0
    takeovers: int = 0
    takeover_seconds: float = 0.0


_COUNTED_IN = {
    "attempt": "attempts",
    "ownership_change": "ownership_changes",
    "body_duration": "bodies",
    "takeover_latency": "takeovers",
}
_TIMED_IN = {"body_duration": "body_seconds", "takeover_latency": "takeover_seconds"}


class Tally:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, Totals] = {}

    def add(self, happening: Happening) -> None:
        with self._lock:
            name = happening.name
            if name not in self._totals and len(self._totals) >= MAX_NAMES:
                name = OTHER_NAMES
            totals = self._totals.get(name, Totals())
            count = _COUNTED_IN.get(happening.kind, happening.kind)
            changes = {count: getattr(totals, count) + 1}
            if timed := _TIMED_IN.get(happening.kind):
                changes[timed] = getattr(totals, timed) + happening.seconds
            self._totals[name] = replace(totals, **changes)

    def read(self) -> dict[str, Totals]:
        with self._lock:
            return dict(self._totals)


_TALLY = Tally()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_TALLY.reset)


def election_totals() -> dict[str, Totals]:
    """Return this process's figures by lock name."""
    return _TALLY.read()


class Reporter:
    """Tells the tally and the observer. A broken observer never disturbs the election."""

    def __init__(self, name: str, observer: Callable[[Happening], object] | None) -> None:
        self._name = name
        self._observer = observer
        self._complaint_level = logging.WARNING

    def __call__(self, kind: Kind, seconds: float | None = None) -> None:
        happening = Happening(self._name, kind, seconds)
        _TALLY.add(happening)
        if self._observer is None:
            return
        try:
            self._observer(happening)
        except Exception as error:
            log.log(self._complaint_level, "the observer of %r raised %r", self._name, error)
            self._complaint_level = logging.DEBUG
