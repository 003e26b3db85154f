"""All that the checker judges: what producers and the receiver saw, and what MongoDB holds."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from chaos.cluster import Cluster, pid_of
from chaos.producers import Producers
from chaos.receiver import Arrival, read_ledger
from chaos.workload import Sent

# A key is an endpoint's name and an eventId.
Key = tuple[str, str]


@dataclass
class Strike:
    """One fault as it happened. Times are Unix seconds: every process is on this machine."""

    kind: str
    alone: bool
    began: float
    healed: float = 0.0
    # These two say whose attempts it can cut short. A fault of the broker or of beat, a clean stop
    # and a wrong clock have neither, so they excuse no duplicate.
    victim: int | None = None
    hits_every_worker: bool = False
    # These two say how it can delay a bystander: it loses a poller, claims or messages until that
    # time, or nothing of some sort can happen until it is healed.
    loses_until: float | None = None
    stops: Literal["everything", "ticks"] | None = None
    takeover: float | None = None
    lost_messages: list[str] = field(default_factory=list)  # These are ids of deliveries.


class Attempt(NamedTuple):
    began: float
    duration: float | None  # This is None if its worker never told.
    pid: int
    outcome: str
    interrupted: bool = False


class Delivery(NamedTuple):
    id: str
    status: str
    attempts: list[Attempt]
    failures: int = 0
    reason: str | None = None


class Entry(NamedTuple):
    """What the transactional handler wrote for one event. `place` counts within its account."""

    event_id: str
    digest: str
    place: int


@dataclass
class Evidence:
    committed: dict[str, Sent]
    aborted: set[str]
    arrivals: list[Arrival]
    entries: list[Entry]
    balance: int
    statuses: dict[str, str]  # The keys are eventIds.
    deliveries: dict[Key, Delivery]
    strikes: list[Strike]
    complaints: list[str]  # These are about the processes themselves.
    committed_at: dict[str, float] = field(default_factory=dict)
    # The build that is upgraded promises a bystander nothing, so waits count from this time on.
    upgraded_at: float = 0.0


def gather(
    cluster: Cluster, producers: Producers, strikes: list[Strike], upgraded_at: float
) -> Evidence:
    db = cluster.db
    events = db.outbox_events.find({}, {"eventId": 1, "status": 1})
    tracebacks = [
        f"{process.log_path} has a traceback"
        for process in (*cluster.processes, cluster.stranger.worker)
        if process.log_path.exists() and b"Traceback" in process.log_path.read_bytes()
    ]
    return Evidence(
        committed=producers.committed,
        aborted=producers.aborted,
        arrivals=read_ledger(cluster.ledger),
        entries=[Entry(row["eventId"], row["digest"], row["place"]) for row in db.entries.find()],
        balance=sum(account["balance"] for account in db.accounts.find()),
        statuses={row["eventId"]: row.get("status", "PENDING") for row in events},
        deliveries=_deliveries(cluster),
        strikes=strikes,
        complaints=cluster.unexpected_exits + tracebacks,
        committed_at=producers.committed_at,
        upgraded_at=upgraded_at,
    )


def _seconds(time: datetime) -> float:
    return time.replace(tzinfo=UTC).timestamp()


def _deliveries(cluster: Cluster) -> dict[Key, Delivery]:
    db = cluster.db
    names = {row["_id"]: row["name"] for row in db.outbox_endpoints.find()}
    attempts: dict[str, list[Attempt]] = defaultdict(list)
    for row in db.outbox_attempts.find(sort=[("_id", 1)]):
        attempts[row["_id"].rpartition("-")[0]].append(_attempt(row))
    return {
        (names[row["endpoint"]], row["eventId"]): Delivery(
            row["_id"],
            row["status"],
            attempts[row["_id"]],
            row.get("failures", 0),
            row.get("reason"),
        )
        for row in db.outbox_deliveries.find(
            {}, ["endpoint", "eventId", "status", "failures", "reason"]
        )
    }


def _attempt(row: dict[str, Any]) -> Attempt:
    return Attempt(
        _seconds(row["startedAt"]),
        row["durationMs"] / 1000 if "durationMs" in row else None,
        pid_of(row["worker"]) if ":" in row["worker"] else 0,  # A pull consumer has none.
        row["outcome"],
        row.get("interrupted", False),
    )
