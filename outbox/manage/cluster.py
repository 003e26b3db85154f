"""The processes of one environment: who polls, who delivers, and who cannot do the job."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from outbox.model.endpoint import Endpoint
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.monitoring.workers import WorkerRow


@dataclass(frozen=True, slots=True, kw_only=True)
class Leader:
    """The poller of one partition. Partitions count from 0, as the lease's slots do."""

    node: str
    since: datetime
    expires_at: datetime
    fencing_number: int
    partition: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Worker:
    name: str
    slots: int
    handlers: tuple[str, ...]
    seen_at: datetime
    broker: str | None
    problem: str | None  # This says why the worker cannot do all of its job.


@dataclass(frozen=True, slots=True, kw_only=True)
class LastRun:
    """When a periodic job last ran, and where."""

    at: datetime
    age: float
    worker: str


@dataclass(frozen=True, slots=True)
class UnsupportedEndpoint:
    tenant: str
    name: str
    reason: str


@dataclass(frozen=True, slots=True)
class Disagreement:
    """The live workers' names, grouped by what each has for `subject`."""

    subject: str
    workers: dict[str, list[str]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster:
    environment: str
    lease: str
    leader: Leader | None  # This is the first of the pollers.
    pollers: tuple[Leader, ...]
    partitions: int
    vacant_partitions: tuple[int, ...]
    workers: tuple[Worker, ...]
    silent_workers: tuple[Worker, ...]  # Their heartbeat stopped without a goodbye.
    disagreements: tuple[Disagreement, ...]
    unsupported_endpoints: tuple[UnsupportedEndpoint, ...]
    tick: LastRun | None
    poll: LastRun | None
    recovery: LastRun | None

    @property
    def is_stalled(self) -> bool:
        return self.leader is None or not self.workers


def read_cluster(store: Store, settings: Settings, endpoints: Iterable[Endpoint]) -> Cluster:
    """Those of `endpoints` that have a problem are reported as unsupported."""
    now, lease = store.clock.now(), settings.lease_name("poll")
    pollers = tuple(
        Leader(
            node=holder.node,
            since=holder.acquired_at,
            expires_at=holder.expires_at,
            fencing_number=holder.fencing_number,
            partition=holder.slot,
        )
        for holder in sorted(store.leases.snapshot(lease), key=lambda holder: holder.slot)
        if holder.name == lease and not holder.released
    )
    alive = _main_heartbeats(store.workers.alive(now))
    # Workers that disagree all use the lowest number.
    partitions = min((row.pollers for row in alive), default=settings.pollers)
    runs = last_runs(store)
    return Cluster(
        environment=settings.environment,
        lease=lease,
        leader=next(iter(pollers), None),
        pollers=pollers,
        partitions=partitions,
        vacant_partitions=tuple(sorted({*range(partitions)} - {one.partition for one in pollers})),
        workers=tuple(map(_view, alive)),
        silent_workers=tuple(map(_view, _main_heartbeats(store.workers.silent(now)))),
        disagreements=tuple(_disagreements(alive)),
        unsupported_endpoints=tuple(
            UnsupportedEndpoint(endpoint.tenant, endpoint.name, endpoint.problem)
            for endpoint in endpoints
            if endpoint.problem
        ),
        tick=runs.get("tick"),
        poll=runs.get("poll"),
        recovery=runs.get("recover"),
    )


def last_runs(store: Store) -> dict[str, LastRun]:
    pulses, now = store.workers.pulses(), store.clock.now()
    return {
        job: LastRun(
            at=row["at"], age=max(0.0, (now - row["at"]).total_seconds()), worker=row["worker"]
        )
        for job, row in pulses.items()
    }


def _main_heartbeats(rows: Iterable[WorkerRow]) -> list[WorkerRow]:
    """An application's worker has a second heartbeat for its tasks, which is left out."""
    return sorted((row for row in rows if not row.tasks), key=lambda row: row.name)


def _view(row: WorkerRow) -> Worker:
    return Worker(
        name=row.name,
        slots=row.slots,
        handlers=tuple(sorted(row.handlers)),
        seen_at=row.seen_at,
        broker=row.broker or None,
        problem=row.problem,
    )


def _disagreements(workers: Sequence[WorkerRow]) -> Iterator[Disagreement]:
    key_sets = list(dict.fromkeys(row.key_ids for row in workers if row.key_ids is not None))
    groups: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in workers:
        groups["OUTBOX_POLLERS"][str(row.pollers)].append(row.name)
        if row.claim_timeout is not None:
            groups["OUTBOX_CLAIM_TIMEOUT"][f"{row.claim_timeout:g}s"].append(row.name)
        if row.key_ids is not None:
            groups["their secret keys"][f"set {key_sets.index(row.key_ids) + 1}"].append(row.name)
    for subject, by_value in groups.items():
        if len(by_value) > 1:
            yield Disagreement(subject, dict(by_value))
