"""Who is alive, how much they can take, and when each periodic job last ran."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from outbox.store.collections import Collections, Document, among

Pulse = Literal["tick", "poll", "recover"]
_PULSES: tuple[Pulse, ...] = ("tick", "poll", "recover")


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the live workers can take."""

    slots: int = 0
    workers: frozenset[str] = frozenset()
    handlers: frozenset[str] = frozenset()


class Workers:
    def __init__(self, collections: Collections, environment: str) -> None:
        self._workers = collections.workers
        self._pulses = collections.pulses
        self._environment = environment

    def heartbeat(
        self,
        name: str,
        slots: int,
        handlers: Collection[str],
        broker: str,
        now: datetime,
        until: datetime,
    ) -> None:
        fields = {
            "environment": self._environment,
            "slots": slots,
            "handlers": sorted(handlers),
            "broker": broker,
            "seenAt": now,
            "expiresAt": until,
        }
        self._workers.update_one({"_id": name}, {"$set": fields}, upsert=True)

    def leave(self, name: str) -> None:
        self._workers.delete_one({"_id": name})

    def alive(self, now: datetime) -> list[Document]:
        query = {"environment": self._environment, "expiresAt": {"$gt": now}}
        return list(self._workers.find(query))

    def capacity(self, now: datetime) -> Capacity:
        workers = self.alive(now)
        return Capacity(
            sum(worker["slots"] for worker in workers),
            frozenset(worker["_id"] for worker in workers),
            frozenset(handler for worker in workers for handler in worker["handlers"]),
        )

    def note_pulse(self, pulse: Pulse, worker: str, time: datetime) -> None:
        update = {"$max": {"at": time}, "$set": {"worker": worker}}
        self._pulses.update_one({"_id": f"{self._environment}:{pulse}"}, update, upsert=True)

    def pulses(self) -> dict[Pulse, Document]:
        """`at` and `worker` of each job that has ever run."""
        names = {f"{self._environment}:{pulse}": pulse for pulse in _PULSES}
        return {names[row["_id"]]: row for row in self._pulses.find({"_id": among(names)})}
