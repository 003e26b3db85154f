"""The outbox's collections as a recovery store."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from pymongo.database import Database

from outbox.delivery.decide import attempts_allowed
from outbox.delivery.pull import time_out
from outbox.model.delivery import (
    ENDPOINT_DELETED,
    Reason,
    crashed_too_often,
    id_bytes,
    new_token,
)
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.names import Status
from outbox.model.tasks import digests_in
from outbox.recovery.protocols import StaleClaim
from outbox.settings import Settings, load_settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.deliveries.abandoned import end_transactions
from outbox.store.deliveries.rows import DeliveryRow
from outbox.store.events.candidates import tenant_of
from outbox.store.shards import EVERYTHING, EventRef, Partition

_LONG_AGO = datetime.min.replace(tzinfo=UTC)


class _Record(NamedTuple):
    document: Document | DeliveryRow
    is_event: bool
    reason: Reason | None = None


class MongoRecoveryStore:
    """`MongoRecoveryStore(db)` takes the prefix and the limits from the `OUTBOX_` settings."""

    def __init__(
        self,
        db: Database[Any] | Store,
        settings: Settings | None = None,
        partition: Partition = EVERYTHING,
    ) -> None:
        self._partition = partition
        self._settings = settings or load_settings()
        self._store = db if isinstance(db, Store) else Store(db, self._settings)
        self._now = self._store.clock.now

    def new_token(self) -> str:
        return new_token(self._now())

    def load(self, limit: int) -> list[StaleClaim]:
        self._store.schema.check_format()
        # A task is reset instead. It then waits in MongoDB until a worker has room for it.
        return [claim for claim in self._deliveries(limit, ()) if not digests_in(claim.id)]

    def reserve(self, claims: Sequence[StaleClaim], token: str) -> set[str]:
        return self._store.deliveries.reserve_if_expired(_documents(claims), token, self._now())

    def mark(self, claims: Sequence[StaleClaim], token: str) -> set[str]:
        now = self._now()
        until = now + timedelta(seconds=self._settings.claim_timeout)
        return self._store.deliveries.refresh_if_reserved(
            [claim.id for claim in claims], token, now, until
        )

    def clear(self, claims: Sequence[StaleClaim], token: str) -> None:
        if ids := [row["_id"] for row in _documents(claims) if "worker" in row]:
            self._store.deliveries.tidy_if_reserved(ids, token)

    def list_stale(self, limit: int, exclude: Collection[str]) -> list[StaleClaim]:
        self._store.schema.check_format()
        events = self._store.event_queries.expired_claims(self._now(), limit, self._partition)
        both = sorted([*map(_event, events), *self._deliveries(limit, exclude)], key=_expiry)
        return both[: limit or None]

    def reset(self, claims: Sequence[StaleClaim]) -> int:
        now = self._now()
        events = [_ref(claim.record.document) for claim in claims if claim.record.is_event]
        deliveries = [claim.record.document for claim in claims if not claim.record.is_event]
        reset = self._store.events.reset_if_expired(events, now)
        return reset + self._store.deliveries.reset_if_expired(deliveries, now)

    def fail(self, claims: Sequence[StaleClaim]) -> set[str]:
        groups: dict[tuple[Reason, str], list[StaleClaim]] = defaultdict(list)
        for claim in claims:
            groups[claim.record.reason, claim.hopeless or ""].append(claim)
        ended: set[str] = set()
        for (reason, error), group in groups.items():
            ended |= self._store.deliveries.fail_if_expired(
                _documents(group), self._now(), reason, error
            )
        return ended

    def _deliveries(self, limit: int, exclude: Collection[str]) -> list[StaleClaim]:
        rows = self._store.delivery_queries.expired_claims(
            self._now(), limit, exclude, self._partition
        )
        if ended := [row["_id"] for row in rows if row.get("status") == Status.DONE]:
            self._store.deliveries.tidy_if_finished(ended)
            rows = [row for row in rows if row["_id"] not in ended]
        named = {row["endpoint"] for row in rows if row.get("endpoint")}
        endpoints = self._store.endpoints.load(named, with_target=False)
        pulled = {id_ for id_, endpoint in endpoints.items() if endpoint.kind is Kind.PULL}
        if unanswered := [row for row in rows if row.get("endpoint") in pulled]:
            time_out(self._store, self._settings, unanswered, endpoints)
            rows = [row for row in rows if row.get("endpoint") not in pulled]
        handlers = {id_ for id_, endpoint in endpoints.items() if endpoint.kind is Kind.HANDLER}
        self._end_transactions([row for row in rows if row.get("endpoint") in handlers])
        return [self._claim(row, endpoints.get(row.get("endpoint", ""))) for row in rows]

    def _claim(self, row: DeliveryRow, endpoint: Endpoint | None) -> StaleClaim:
        reason, error = self._why_hopeless(row, endpoint)
        return StaleClaim(
            id=row["_id"],
            event_id=row["eventId"],
            destination=endpoint.name if endpoint else None,
            hopeless=error,
            record=_Record(row, is_event=False, reason=reason),
        )

    def _end_transactions(self, rows: Sequence[DeliveryRow]) -> None:
        if workers := {row["worker"] for row in rows if "worker" in row}:
            alive = self._store.workers.capacity(self._now()).workers
            if dead := workers - alive:
                end_transactions(self._store.collections, dead)

    def _why_hopeless(
        self, row: DeliveryRow, endpoint: Endpoint | None
    ) -> tuple[Reason, str] | tuple[None, None]:
        settings = self._settings
        if endpoint is None:
            return Reason.UNSENDABLE, ENDPOINT_DELETED
        allowed = attempts_allowed(settings, schedule := endpoint.retry_schedule)
        if endpoint.kind is not Kind.TASK and row.get("failures", 0) >= allowed:
            limit = "OUTBOX_MAX_ATTEMPTS" if schedule is None else "its retry schedule"
            return Reason.EXHAUSTED, f"it has used its {allowed} attempts ({limit})"
        if row.get("crashes", 0) + ("run" in row) >= settings.max_crashes:
            return Reason.CRASHED, crashed_too_often(settings.max_crashes)
        return None, None


def _event(row: Document) -> StaleClaim:
    ours = row.get("outbox")
    event_id = ours.get("eventId") if isinstance(ours, dict) else None
    return StaleClaim(
        id=id_bytes(row["_id"]).hex(),
        event_id=event_id or str(row["_id"]),
        record=_Record(row, is_event=True),
    )


def _ref(event: Document) -> EventRef:
    return EventRef(event["_id"], tenant_of(event) or "")


def _documents(claims: Sequence[StaleClaim]) -> list[DeliveryRow]:
    return [claim.record.document for claim in claims]


def _expiry(claim: StaleClaim) -> datetime:
    expiry = claim.record.document.get("claimExpiresAt")
    return expiry if isinstance(expiry, datetime) else _LONG_AGO
