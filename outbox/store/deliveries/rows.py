"""The shape of a stored delivery, and how a new one is made."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypedDict

from bson import Regex

from outbox.model.customers import CUSTOMER_PREFIX, is_customer
from outbox.model.delivery import CANCELLED, Claim, Reason, Run, delivery_id
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.model.tasks import digests_in
from outbox.store.shards import TASK_LINES, EventRef


class DeliveryRow(TypedDict, total=False):
    """A document of `outbox_deliveries`. docs/reference/storage.md says what each field means."""

    _id: str
    event: Any
    eventId: str
    tenant: str
    routingKey: str
    endpoint: str
    bucket: int
    status: Status
    createdAt: datetime
    dueAt: datetime
    expiresAt: datetime
    attempts: int
    failures: int
    crashes: int
    ownFaults: int
    size: int
    reason: Reason
    cancelledInPortal: bool
    lastError: str
    finishedAt: datetime
    lane: str
    waitingIn: str
    line: str
    seq: Any
    headOf: str
    claimTokens: list[str]
    claimExpiresAt: datetime
    run: str
    worker: str
    startedAt: datetime
    startedBy: str
    settleAt: datetime
    revision: int
    sole: bool
    system: bool


class Routable(NamedTuple):
    """A claimed event, with what routing needs of it."""

    document_id: Any
    identity: str
    seq: Any
    first_claim: bool
    event_id: str
    tenant: str
    exchange: str
    routing_key: str
    ordering_key: str | None
    not_before: datetime | None
    expires_at: datetime | None
    body: bytes = b""
    reopened: bool = False  # A user has set the event back to PENDING.
    by_tenant: bool = False

    @property
    def ref(self) -> EventRef:
        return EventRef(self.document_id, self.tenant, self.event_id)


def lane_of(endpoint_id: str, tenant: str) -> str:
    """Name the queue in which one tenant's events wait for one endpoint."""
    return f"{endpoint_id}:{tenant}"


# The same name, as MongoDB computes it from a stored delivery.
OWN_LANE = {"$concat": ["$endpoint", ":", "$tenant"]}


def endpoint_of(lane: str) -> str:
    """Return the id of the endpoint for which a lane's deliveries wait."""
    return lane.partition(":")[0]


def new_delivery(event: Routable, endpoint_id: str, now: datetime, *, sole: bool) -> DeliveryRow:
    """The delivery waits in its lane, or behind its ordering key."""
    lane = lane_of(endpoint_id, event.tenant)
    row: DeliveryRow = {
        "_id": delivery_id(event.identity, endpoint_id),
        "event": event.document_id,
        "eventId": event.event_id,
        "tenant": event.tenant,
        "routingKey": event.routing_key,
        "endpoint": endpoint_id,
        "status": Status.PENDING,
        "createdAt": now,
        "dueAt": max(now, event.not_before or now),
        "seq": event.seq,
        "attempts": 0,
        "size": len(event.body),
    }
    if sole:
        row["sole"] = True
    if event.expires_at:
        row["expiresAt"] = event.expires_at
    if event.exchange == SYSTEM_EXCHANGE:
        row["system"] = True
    if event.ordering_key is None:
        row["lane"] = lane
    else:
        owner = lane_of(TASK_LINES, event.tenant) if digests_in(endpoint_id) else lane
        prefix = CUSTOMER_PREFIX if is_customer(event.tenant, event.by_tenant) else ""
        row["line"] = row["waitingIn"] = f"{owner}:{prefix}{event.ordering_key}"
    return row


def key_of(line: str) -> str:
    """Return the ordering key of a line, as its events spell it."""
    return line.split(":", 2)[2].removeprefix(CUSTOMER_PREFIX)


def cancelled(row: DeliveryRow, now: datetime) -> DeliveryRow:
    """Turn a new delivery into one that was cancelled before it could wait anywhere."""
    row.pop("lane", None), row.pop("waitingIn", None)
    row.update({"status": Status.FAILED, "reason": Reason.CANCELLED, "lastError": CANCELLED})
    row.update({"finishedAt": now, "settleAt": now, "revision": 1})
    return row


def is_cancelled_by_staff(row: Mapping[str, Any]) -> bool:
    return row.get("reason") == Reason.CANCELLED and not row.get("cancelledInPortal")


def to_run(row: DeliveryRow, run_id: str, token: str, attempt: int, now: datetime) -> Run:
    return Run(
        run_id,
        token,
        row["_id"],
        row["event"],
        row["endpoint"],
        row["tenant"],
        attempt,
        row.get("failures", 0),
        row.get("crashes", 0),
        row["createdAt"],
        now,
        row.get("expiresAt"),
        row.get("ownFaults", 0),
        row.get("size", 0),
        row.get("line"),
        "sole" in row and "revision" not in row,
        row.get("bucket", 0),
    )


def of_events(identities: Iterable[str]) -> dict[str, Any]:
    """Match these events' deliveries. MongoDB reads each prefix as one range of the `_id` index."""
    return {"_id": {"$in": [Regex(f"^{identity}") for identity in identities]}}


def of_endpoints(ids: Iterable[str]) -> dict[str, Any]:
    """Match the names of these endpoints' lanes, or of their lines."""
    return {"$in": [Regex(f"^{id_}:") for id_ in ids]}


def claim_new(row: DeliveryRow, token: str, until: datetime) -> tuple[DeliveryRow, Claim]:
    """Return a claimed copy of a new delivery. Inserting that copy saves the claim's own write."""
    claimed = row.copy()
    del claimed["lane"]
    claimed.update({"status": Status.CLAIMED, "attempts": 1})
    claimed.update({"claimTokens": [token], "claimExpiresAt": until})
    return claimed, Claim(row["eventId"], row["_id"], token)
