"""Leases within one process."""

import threading
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from outbox.leader.backend import MAX_CANDIDATES, Candidate, Grant, Holder
from outbox.leader.backends.stored import choose_slot, is_held_by, live_holders
from outbox.leader.lease import monotonic


@dataclass
class _Entry:
    candidate: Candidate
    idle_since: datetime


class MemoryLeases:
    """Elects among the threads and tasks that share this object. Nothing outlives it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[str, dict[int, Holder]] = {}
        self._entries: dict[str, dict[str, _Entry]] = {}
        self._origin = datetime.now(UTC) - timedelta(seconds=monotonic())

    def acquire(
        self, name: str, *, slots: int, owner: str, node: str, lease_time: float
    ) -> Grant | None:
        with self._lock:
            now = self._now()
            holders = self._holders.setdefault(name, {})
            slot = choose_slot(holders, slots=slots, owner=owner, now=now)
            if slot is None:
                return None
            previous = holders.get(slot)
            if previous and is_held_by(previous, owner=owner, now=now):
                return Grant(holder=self._prolong(previous, now, lease_time))
            holders[slot] = Holder(
                name=name,
                slot=slot,
                node=node,
                owner=owner,
                fencing_number=1 + max((h.fencing_number for h in holders.values()), default=0),
                acquired_at=now,
                renewed_at=now,
                expires_at=now + timedelta(seconds=lease_time),
            )
            return Grant(holder=holders[slot], previous=previous)

    def renew(self, holder: Holder, *, lease_time: float) -> bool:
        with self._lock:
            now, stored = self._now(), self._stored(holder)
            if stored is None or stored.released or stored.expires_at <= now:
                return False
            self._prolong(stored, now, lease_time)
            return True

    def release(self, holder: Holder, *, min_hold: float) -> bool:
        with self._lock:
            if (stored := self._stored(holder)) is None:
                return False
            until = max(self._now(), stored.acquired_at + timedelta(seconds=min_hold))
            self._holders[holder.name][holder.slot] = replace(
                stored, released=True, expires_at=until
            )
            return True

    def snapshot(self, prefix: str = "") -> list[Holder]:
        with self._lock:
            named = (held for name, held in self._holders.items() if name.startswith(prefix))
            return live_holders((holder for held in named for holder in held.values()), self._now())

    def register(
        self, name: str, *, node: str, candidate_time: float, succeeded: bool | None = None
    ) -> list[Candidate]:
        with self._lock:
            now = self._now()
            entries = self._entries[name] = self._live(name, now)
            if node not in entries and len(entries) < MAX_CANDIDATES:
                entries[node] = _Entry(Candidate(node=node, registered_at=now, expires_at=now), now)
            if entry := entries.get(node):
                entry.candidate = replace(
                    entry.candidate,
                    expires_at=now + timedelta(seconds=candidate_time),
                    successes=entry.candidate.successes + (succeeded is True),
                    failures=entry.candidate.failures + (succeeded is False),
                )
                if succeeded is not None:
                    entry.idle_since = now
            return self._candidates(name, now)

    def withdraw(self, name: str, *, node: str) -> None:
        with self._lock:
            self._entries.get(name, {}).pop(node, None)

    def candidates(self, name: str) -> list[Candidate]:
        with self._lock:
            return self._candidates(name, self._now())

    def _now(self) -> datetime:
        return self._origin + timedelta(seconds=monotonic())

    def _prolong(self, stored: Holder, now: datetime, lease_time: float) -> Holder:
        until = max(stored.expires_at, now + timedelta(seconds=lease_time))
        renewed = replace(stored, renewed_at=now, expires_at=until)
        self._holders[stored.name][stored.slot] = renewed
        return renewed

    def _stored(self, holder: Holder) -> Holder | None:
        found = self._holders.get(holder.name, {}).get(holder.slot)
        if found and (found.owner, found.fencing_number) == (holder.owner, holder.fencing_number):
            return found
        return None

    def _live(self, name: str, now: datetime) -> dict[str, _Entry]:
        entries = self._entries.get(name, {}).items()
        return {node: entry for node, entry in entries if entry.candidate.expires_at > now}

    def _candidates(self, name: str, now: datetime) -> list[Candidate]:
        return [
            replace(entry.candidate, idle_seconds=(now - entry.idle_since).total_seconds())
            for entry in self._live(name, now).values()
        ]
