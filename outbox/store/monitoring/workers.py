"""Who is alive, what each worker can do, and when each periodic job last ran."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Literal

from outbox.handlers import handler_key
from outbox.model.endpoint import MAX_CONCURRENCY, Endpoint, Kind
from outbox.model.format import FORMAT_VERSION
from outbox.model.tasks import TASKS_HANDLER, digest, digests_in
from outbox.store.collections import Collections, Document, among
from outbox.store.shards import Partition

Pulse = Literal["tick", "poll", "recover"]
_PULSES: tuple[Pulse, ...] = ("tick", "poll", "recover")


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerRow:
    """A worker's heartbeat."""

    name: str
    slots: int
    seen_at: datetime
    broker: str = ""
    handlers: frozenset[str] = frozenset()
    declarations: frozenset[str] = frozenset()  # These ids say which release of each it has.
    key_ids: frozenset[str] | None = None  # The worker can open secrets sealed under these keys.
    problem: str | None = None  # This says why the worker cannot do all of its job.
    pollers: int = 1
    claim_timeout: float | None = None
    started_at: datetime | None = None
    ticked_at: datetime | None = None
    # For each fencing number of the poll lease that it holds, the number of partitions in use.
    polls: Mapping[int, int] = field(default_factory=dict, hash=False)
    # An application's worker has a second heartbeat, for its tasks. Only that one has these.
    tasks: frozenset[str] = frozenset()
    queues: frozenset[str] = frozenset()
    task_slots: int = 0


@dataclass(frozen=True, slots=True)
class Capacity:
    """What the live workers can take."""

    slots: int = 0
    workers: frozenset[str] = frozenset()
    handlers: frozenset[str] = frozenset()
    runners: tuple[WorkerRow, ...] = ()

    @classmethod
    def of(cls, workers: list[WorkerRow]) -> "Capacity":
        return cls(
            sum(worker.slots for worker in workers),
            frozenset(worker.name for worker in workers),
            frozenset(handler for worker in workers for handler in worker.handlers),
            tuple(worker for worker in workers if worker.queues),
        )

    def pool_of(self, endpoint: Endpoint) -> str | None:
        """Name the slots that the endpoint's deliveries take, or None if no worker can run them.

        "" is the delivery engines'. A task takes those of its queue, unless it has a cap. Then it
        has a pool of that size, so that the cap holds over all of its queues.
        """
        if endpoint.kind == Kind.PULL:  # Its consumers claim its deliveries, and no worker does.
            return None
        if endpoint.kind == Kind.HANDLER:
            return "" if handler_key(endpoint.tenant, endpoint.name) in self.handlers else None
        if not (digests := digests_in(endpoint.id)):
            return ""
        if not self.workers:  # `outbox.testing` runs tasks in its engine.
            return "" if TASKS_HANDLER in self.handlers else None
        queue, name = digests
        if not any(queue in _digests(r.queues) and name in _digests(r.tasks) for r in self.runners):
            return None
        cap = endpoint.max_concurrency
        return queue if cap == MAX_CONCURRENCY else f"{name}/{cap}"

    def slots_in(self, pool: str) -> int:
        if not pool:
            return self.slots
        key, _, cap = pool.partition("/")
        able = (r for r in self.runners if key in _digests(r.tasks if cap else r.queues))
        return min(sum(runner.task_slots for runner in able), int(cap or MAX_CONCURRENCY))


@lru_cache(maxsize=1024)
def _digests(names: frozenset[str]) -> frozenset[str]:
    return frozenset(map(digest, names))


class Workers:
    def __init__(self, collections: Collections, environment: str) -> None:
        self._workers = collections.workers
        self._pulses = collections.pulses
        self._environment = environment

    def heartbeat(self, worker: WorkerRow, until: datetime) -> None:
        fields = {
            "environment": self._environment,
            "format": FORMAT_VERSION,
            "slots": worker.slots,
            "handlers": sorted(worker.handlers),
            "declarations": sorted(worker.declarations),
            "tasks": sorted(worker.tasks),
            "queues": sorted(worker.queues),
            "taskSlots": worker.task_slots,
            "broker": worker.broker,
            "keyIds": None if worker.key_ids is None else sorted(worker.key_ids),
            "problem": worker.problem,
            "pollers": worker.pollers,
            "claimTimeout": worker.claim_timeout,
            "startedAt": worker.started_at,
            "tickedAt": worker.ticked_at,
            "seenAt": worker.seen_at,
            "expiresAt": until,
        }
        self._workers.update_one({"_id": worker.name}, {"$set": fields}, upsert=True)

    def announce_poller(self, name: str, slot: int, fencing_number: int, partitions: int) -> bool:
        """Record how a holder of the poll lease divides the tenants. False without a heartbeat."""
        update = {"$set": {f"polls.{slot}": {"lease": fencing_number, "partitions": partitions}}}
        return self._workers.update_one({"_id": name}, update).matched_count == 1

    def leave(self, name: str) -> None:
        self._workers.delete_one({"_id": name})

    def alive(self, now: datetime) -> list[WorkerRow]:
        return self._find({"expiresAt": {"$gt": now}})

    def named(self, names: Iterable[str]) -> list[WorkerRow]:
        return self._find({"_id": among(names)})

    def silent(self, now: datetime) -> list[WorkerRow]:
        """The workers whose heartbeat stopped within the last hour, and that did not say goodbye.

        One is left out once a worker with the same host name has started in its place.
        """
        starts = [(_host(row), row.started_at) for row in self.alive(now) if row.started_at]
        return [
            row
            for row in self._find({"expiresAt": {"$lte": now}})
            if not any(host == _host(row) and at > row.seen_at for host, at in starts)
        ]

    def capacity(self, now: datetime) -> Capacity:
        return Capacity.of(self.alive(now))

    def live_environments(self, now: datetime) -> set[str]:
        return set(self._workers.distinct("environment", {"expiresAt": {"$gt": now}}))

    def note_pulse(self, pulse: Pulse, worker: str, time: datetime) -> None:
        update = {"$max": {"at": time}, "$set": {"worker": worker}}
        self._pulses.update_one({"_id": f"{self._environment}:{pulse}"}, update, upsert=True)

    def compare_slots(self, partition: Partition, held: Mapping[str, int]) -> Counter[str]:
        """Record the slots that one poller holds in each pool, and return what the others hold."""
        others: Counter[str] = Counter()
        if partition.of > 1:
            key = {"_id": f"{self._environment}:slots"}
            update = {"$set": {str(partition.slot): list(held.items())}}
            before = self._pulses.find_one_and_update(key, update, upsert=True) or {}
            for slot in {*range(partition.of)} - {partition.slot}:
                others.update(dict(before.get(str(slot), ())))
        return others

    def pulses(self) -> dict[Pulse, Document]:
        """The `at` and `worker` of each job that has ever run."""
        names = {f"{self._environment}:{pulse}": pulse for pulse in _PULSES}
        return {names[row["_id"]]: row for row in self._pulses.find({"_id": among(names)})}

    def _find(self, query: Document) -> list[WorkerRow]:
        return list(map(_to_row, self._workers.find({"environment": self._environment} | query)))


def _host(worker: WorkerRow) -> str:
    return worker.name.rpartition(":")[0]


def _to_row(document: Document) -> WorkerRow:
    get = document.get
    return WorkerRow(
        name=document["_id"],
        slots=document["slots"],
        seen_at=document["seenAt"],
        broker=get("broker", ""),
        handlers=frozenset(document["handlers"]),
        declarations=frozenset(get("declarations", ())),
        tasks=frozenset(get("tasks", ())),
        queues=frozenset(get("queues", ())),
        task_slots=get("taskSlots", 0),
        key_ids=None if get("keyIds") is None else frozenset(document["keyIds"]),
        problem=get("problem"),
        pollers=get("pollers", 1),
        claim_timeout=get("claimTimeout"),
        started_at=get("startedAt"),
        ticked_at=get("tickedAt"),
        polls={poll["lease"]: poll["partitions"] for poll in get("polls", {}).values()},
    )
