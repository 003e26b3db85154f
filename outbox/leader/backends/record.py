"""The lease rules for stores that can replace one record if nobody else has changed it.

A call reads the name's record with the store's time, applies a rule in this process, and writes
the record back on condition that its version is the same. No lock is held in between, so a node
that is paused there blocks nobody: its write fails, and it reads again.
"""

import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from outbox.leader.backend import MAX_CANDIDATES, Candidate, Grant, Holder
from outbox.leader.lease import monotonic
from outbox.leader.options import positive_seconds
from outbox.leader.outcomes import BackendError, T
from outbox.model.durations import Duration

Document = dict[str, Any]

MAX_BACKOFF_SECONDS = 0.05


@dataclass
class Record:
    """One name's slots and candidates. All times are milliseconds since 1970 on the store's clock.

    `now` may lag the store's clock by up to `resolution_ms`, so every deadline is that much later.
    """

    name: str
    now: int
    stored: Document = field(default_factory=dict)
    version: Any = None
    """What the store compares when it writes. It is None if the name has no record yet."""
    resolution_ms: int = 0
    timed_slots: set[int] | None = None
    """The taken slots, if the store has timers of its own. Otherwise `freeAt` decides."""
    changed: bool = False
    changed_slot: tuple[int, int] | None = None
    """The slot that was changed, and for how many milliseconds it must now stay taken."""

    @property
    def slots(self) -> dict[str, Document]:
        return self.stored.setdefault("slots", {})  # type: ignore[no-any-return]

    def holders(self) -> list[Holder]:
        taken = sorted(filter(self._is_taken, map(int, self.slots)))
        return [self._holder(slot) for slot in taken]

    def without_free_at(self, slot: int) -> Document:
        """A store whose clock counts milliseconds needs no `freeAt`, since it is the expiry."""
        return {name: value for name, value in self.slots[str(slot)].items() if name != "freeAt"}

    def acquire(self, slots: int, owner: str, node: str, lease_time: float) -> Grant | None:
        for holder in self.holders():
            if holder.owner == owner and self.renew(holder, lease_time):
                return Grant(holder=self._holder(holder.slot))
        slot = next((slot for slot in range(slots) if not self._is_taken(slot)), None)
        if slot is None:
            return None
        previous = self._holder(slot) if str(slot) in self.slots else None
        self.stored["fencingNumber"] = self.stored.get("fencingNumber", 0) + 1
        self.slots[str(slot)] = {
            "owner": owner,
            "node": node,
            "fencingNumber": self.stored["fencingNumber"],
            "acquiredAt": self.now,
            "expiresAt": self.now,
            "released": False,
        }
        self._prolong(slot, lease_time)
        return Grant(holder=self._holder(slot), previous=previous)

    def renew(self, holder: Holder, lease_time: float) -> bool:
        held = self._held_by(holder)
        if held is None or held["released"] or not self._is_taken(holder.slot):
            return False
        self._prolong(holder.slot, lease_time)
        return True

    def release(self, holder: Holder, min_hold: float) -> bool:
        if (held := self._held_by(holder)) is None:
            return False
        until = held["acquiredAt"] + to_milliseconds(min_hold)
        free_at = until + self.resolution_ms if min_hold else 0
        held.update(released=True, expiresAt=max(self.now, until), freeAt=free_at)
        self.changed, self.changed_slot = True, (holder.slot, max(0, free_at - self.now))
        return True

    def register(self, node: str, candidate_time: float, succeeded: bool | None) -> list[Candidate]:
        live = [each for each in self.stored.get("candidates", []) if each["expiresAt"] > self.now]
        entry = next((each for each in live if each["node"] == node), None)
        if entry is None:
            if len(live) >= MAX_CANDIDATES:
                return self.candidates()
            entry = {"node": node, "registeredAt": self.now, "idleSince": self.now}
            entry.update(successes=0, failures=0)
            live.append(entry)
        entry["expiresAt"] = self.now + to_milliseconds(candidate_time) + self.resolution_ms
        if succeeded is not None:
            entry["successes" if succeeded else "failures"] += 1
            entry["idleSince"] = self.now
        self.changed, self.stored["candidates"] = True, live
        return self.candidates()

    def withdraw(self, node: str) -> None:
        before = self.stored.get("candidates", [])
        self.stored["candidates"] = [each for each in before if each["node"] != node]
        self.changed = self.stored["candidates"] != before

    def candidates(self) -> list[Candidate]:
        return [
            Candidate(
                node=each["node"],
                registered_at=_as_time(each["registeredAt"]),
                expires_at=_as_time(each["expiresAt"]),
                successes=each["successes"],
                failures=each["failures"],
                idle_seconds=(self.now - each["idleSince"]) / 1000,
            )
            for each in self.stored.get("candidates", [])
            if each["expiresAt"] > self.now
        ]

    def _is_taken(self, slot: int) -> bool:
        if self.timed_slots is not None:
            return slot in self.timed_slots
        if (held := self.slots.get(str(slot))) is None:
            return False
        return bool(held["freeAt" if "freeAt" in held else "expiresAt"] > self.now)

    def _holder(self, slot: int) -> Holder:
        held = self.slots[str(slot)]
        return Holder(
            name=self.name,
            slot=slot,
            node=held["node"],
            owner=held["owner"],
            fencing_number=int(held["fencingNumber"]),
            acquired_at=_as_time(held["acquiredAt"]),
            renewed_at=_as_time(held["renewedAt"]),
            expires_at=_as_time(held["expiresAt"]),
            released=held["released"],
        )

    def _held_by(self, holder: Holder) -> Document | None:
        held = self.slots.get(str(holder.slot))
        if held and (held["owner"], held["fencingNumber"]) == (holder.owner, holder.fencing_number):
            return held
        return None

    def _prolong(self, slot: int, lease_time: float) -> None:
        held, length = self.slots[str(slot)], to_milliseconds(lease_time)
        until = max(held["expiresAt"], self.now + length)
        held.update(renewedAt=self.now, expiresAt=until, freeAt=until + self.resolution_ms)
        self.changed, self.changed_slot = True, (slot, length)


class RecordLeases(ABC):
    """A backend with leases and candidates, built on three operations of its store."""

    def __init__(self, timeout: Duration = 5) -> None:
        self._timeout = positive_seconds("timeout", timeout)

    @abstractmethod
    def _read(self, name: str) -> Record:
        """Return the name's record, or an empty one. Its time is taken during this call."""

    @abstractmethod
    def _read_all(self, prefix: str) -> Iterable[Record]:
        """Return at least the records whose names start with `prefix`."""

    @abstractmethod
    def _write_if_unchanged(self, record: Record) -> bool:
        """Store the record, or return False if its version is no longer the stored one."""

    def acquire(
        self, name: str, *, slots: int, owner: str, node: str, lease_time: float
    ) -> Grant | None:
        return self._apply(name, lambda record: record.acquire(slots, owner, node, lease_time))

    def renew(self, holder: Holder, *, lease_time: float) -> bool:
        return self._apply(holder.name, lambda record: record.renew(holder, lease_time))

    def release(self, holder: Holder, *, min_hold: float) -> bool:
        return self._apply(holder.name, lambda record: record.release(holder, min_hold))

    def snapshot(self, prefix: str = "") -> list[Holder]:
        records = sorted(self._read_all(prefix), key=lambda record: record.name)
        return [held for each in records if each.name.startswith(prefix) for held in each.holders()]

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        return self._apply(name, lambda record: record.register(node, candidate_time, succeeded))

    def withdraw(self, name: str, *, node: str) -> None:
        self._apply(name, lambda record: record.withdraw(node))

    def candidates(self, name: str) -> list[Candidate]:
        return self._apply(name, Record.candidates)

    def _apply(self, name: str, rule: Callable[[Record], T]) -> T:
        give_up_at, backoff = monotonic() + self._timeout, 0.002
        while True:
            record = self._read(name)
            result = rule(record)
            if not record.changed or self._write_if_unchanged(record):
                return result
            if monotonic() > give_up_at:
                raise BackendError(
                    f"other nodes kept changing the lease {name!r} for {self._timeout:g} s: "
                    "raise retry_interval, or the backend's timeout"
                )
            time.sleep(random.uniform(0, backoff))
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)


def to_milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _as_time(milliseconds: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=milliseconds)
