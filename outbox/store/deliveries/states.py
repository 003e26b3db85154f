"""A delivery's state machine. Each transition is a conditional write, named with its condition.

state       status   marked by    meaning
waiting     PENDING  lane         It waits for its `dueAt`, and then for room at its endpoint.
behind      PENDING  waitingIn    It waits behind an earlier delivery of its ordering key.
claimed     CLAIMED  claimTokens  Its task is on the way to a worker.
running     CLAIMED  run          A worker has started it.

from              to                       transition                   actor
-                 waiting, behind, claimed insert_if_new                poller
behind            waiting                  promote_if_headless          poller
waiting           behind                   demote_if_untried            poller
waiting           claimed                  claim_if_ready               poller
claimed           waiting                  release_if_unstarted         poller, worker
claimed           running                  start_if_claimed             worker
running           done, failed, waiting    finish_if_running            worker
running, behind   done, running            finish_and_start_next        worker
claimed, running  claimed                  reserve_if_expired           recovery
claimed, running  waiting                  reset_if_expired             recovery
claimed, running  failed                   fail_if_expired              recovery
any PENDING       failed                   fail_if_too_late             poller
any PENDING       failed                   fail_for_deleted_endpoint    poller, operator
PENDING, claimed  failed                   cancel_unless_running        operator
done, failed      waiting, behind          replay_if_finished           operator

A write that finishes or reopens a delivery also sets `settleAt`, so no crash can lose what must
follow: the event's status, and the next delivery of the ordering key. Only a worker that has
finished the event already leaves it out.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from bson import MinKey
from pymongo import UpdateMany, UpdateOne
from pymongo.errors import BulkWriteError, DuplicateKeyError, PyMongoError

from outbox.model import delivery
from outbox.model.delivery import Claim, Decision, Reason, Run
from outbox.model.names import Status, bucket_of
from outbox.store.collections import (
    ABSENT,
    BY_ID,
    PRESENT,
    Collections,
    Document,
    Update,
    Write,
    among,
    duplicates_in,
    ids_under,
    unset,
    update_each,
)
from outbox.store.deliveries.attempts import Attempts
from outbox.store.deliveries.rows import OWN_LANE, DeliveryRow
from outbox.store.shards import Partition, Shards

# This many messages for one unstarted claim stay able to start it.
MAX_TOKENS = 16

CANCELLED_BY_STAFF = {"reason": Reason.CANCELLED, "cancelledInPortal": ABSENT}

_RUN_FIELDS = ("run", "worker", "startedAt")
_CLAIM_FIELDS = ("claimTokens", "claimExpiresAt", *_RUN_FIELDS)


class DeliveryStates:
    def __init__(self, collections: Collections, shards: Shards) -> None:
        self._shards = shards
        self._deliveries = collections.deliveries
        self._attempts = Attempts(collections)

    # The poller's transitions.

    def insert_if_new(self, rows: Sequence[DeliveryRow]) -> set[str]:
        """Returns the ids of those that exist already.

        Ordered ones go strictly in turn, so a crash never leaves a later one without an earlier.
        """
        existing: set[str] = set()
        buckets = self._shards.buckets({row["endpoint"] for row in rows})
        for row in rows:
            row["bucket"] = buckets[row["endpoint"]] or bucket_of(row["tenant"])
        rows = sorted(rows, key=lambda row: row["bucket"])  # Then each shard gets one batch.
        while rows:
            in_turn = any("line" in row for row in rows)
            try:
                self._deliveries.insert_many([dict(row) for row in rows], ordered=in_turn)
                break
            except BulkWriteError as error:
                positions = duplicates_in(error)
                existing.update(rows[position]["_id"] for position in positions)
                rest = rows[max(positions) + 1 :] if in_turn else []
                existing |= self._ids({"_id": among(row["_id"] for row in rest)})
                rows = [row for row in rest if row["_id"] not in existing]
        return existing

    def promote_if_headless(self, ids: Sequence[str]) -> None:
        """Make each delivery the head of its line, unless that line has a head."""
        become_head = {"headOf": "$line", "waitingIn": "$$REMOVE", "lane": OWN_LANE}

        def promote(some: Sequence[str]) -> None:
            self._update(some, {"waitingIn": PRESENT}, [{"$set": become_head}])

        try:
            promote(ids)
        except DuplicateKeyError:  # This is a second head, which only a rival settler can make.
            for id_ in ids:
                with suppress(DuplicateKeyError):
                    promote([id_])

    def demote_if_untried(self, ids: Sequence[str], now: datetime) -> int:
        """Put heads that still wait for their `notBefore` back behind their key."""
        query = {"headOf": PRESENT, "lane": PRESENT, "attempts": 0, "dueAt": {"$gt": now}}
        # With `settleAt`, no crash before the next promotion can leave the line without a head.
        behind = {"waitingIn": "$line", "settleAt": now, "revision": {"$sum": ["$revision", 1]}}
        update: Update = [{"$set": behind}, {"$unset": ["headOf", "lane"]}]
        return self._update(ids, query, update)

    def claim_if_ready(self, claims: list[Claim], now: datetime, until: datetime) -> list[Claim]:
        """The claims share one token. Returns those that were made."""
        if not claims:
            return []
        ids, token = [claim.delivery_id for claim in claims], claims[0].token
        update = {
            "$set": {"status": Status.CLAIMED, "claimTokens": [token], "claimExpiresAt": until},
            "$unset": unset("lane"),
            "$inc": {"attempts": 1},
        }
        error = None
        try:
            if self._update(ids, {"lane": PRESENT, "dueAt": {"$lte": now}}, update) == len(ids):
                return claims
        except PyMongoError as failure:
            # The write may have got some way. Unread, those claims would wait for recovery.
            error = failure
        made = self._ids({"_id": among(ids), "claimTokens": token})
        if error and not made:
            raise error
        return [claim for claim in claims if claim.delivery_id in made]

    def release_if_unstarted(self, claims: Iterable[Claim]) -> int:
        """Give claims back at no cost. One that a worker has started is left to that worker."""
        return self._write([(query, _to_waiting()) for query in _unstarted(claims)])

    def fail_if_too_late(self, now: datetime, limit: int, partition: Partition) -> int:
        # Any `settleAt` matches. MongoDB needs a condition on an index's first field to seek in it.
        query = {
            "settleAt": {"$gte": MinKey()},
            "status": Status.PENDING,
            "expiresAt": {"$lte": now},
        }
        update = _to_failed(now, Reason.EXPIRED, delivery.EXPIRED)
        return self._update_some(query | partition.deliveries, "unsettled", limit, update)

    def fail_for_deleted_endpoint(self, endpoint_id: str, now: datetime, limit: int) -> int:
        query = {"endpoint": endpoint_id, "status": Status.PENDING}
        update = _to_failed(now, Reason.UNSENDABLE, delivery.ENDPOINT_DELETED)
        return self._update_some(query, "open", limit, update)

    # A worker's transitions. It never holds two runs of one delivery, so a batch shares one
    # condition.

    def start_if_claimed(self, runs: Sequence[Run], worker: str, until: datetime) -> set[str]:
        """Start the claims that nobody has started, and return their ids.

        The runs share one id. Repeating the call with that id renews what the first try started.
        """
        started = _started(runs[0], worker, until)
        claims = [Claim("", run.delivery_id, run.token) for run in runs]
        writes: list[tuple[Document, Update]] = [
            (
                query | {"run": among([None, runs[0].id])},
                {"$set": started | {"startedBy": query["claimTokens"]}},
            )
            for query in _unstarted(claims)
        ]
        return self._still_ours(runs, self._write(writes) == len(runs))

    def extend_if_unstarted(self, claims: Iterable[Claim], until: datetime) -> None:
        """Keep alive the claims that wait in a worker for their transform."""
        self._write([(query, {"$max": {"claimExpiresAt": until}}) for query in _unstarted(claims)])

    def extend_if_running(self, runs: Sequence[Run], until: datetime) -> set[str]:
        """Keep the claims alive, and return the ids of the deliveries that are still ours."""
        update = {"$max": {"claimExpiresAt": until}}
        return self._still_ours(runs, self._write([(_running(runs), update)]) == len(runs))

    def finish_if_running(
        self, groups: Mapping[Decision, Sequence[Run]], now: datetime, settled: Sequence[Run] = ()
    ) -> int:
        """Returns how many of the claims were still ours.

        The `settled` runs succeeded and their events are DONE, so nothing has to follow them.
        """
        writes = [(_running(runs), _decided(key, now)) for key, runs in groups.items()]
        if not settled:
            return self._write(writes)
        quietly = _to_done(now)
        del quietly["$set"]["settleAt"]
        ours = self._write([*writes, (_running(settled) | {"revision": ABSENT}, quietly)])
        if ours < len(settled) + sum(map(len, groups.values())):
            ours += self._write([(_running(settled), _to_done(now))])
        return ours

    def finish_and_start_next(
        self, done: Sequence[Run], successors: Sequence[Run], worker: str, until: datetime
    ) -> set[str]:
        """Finish heads, and start the next delivery of each line. Returns those that started.

        The successors share one run id and one token. Each takes over its head's place under the
        endpoint's cap. So that no count of open claims misses both, the head's claim ends last.
        """
        first = successors[0]
        finish = _to_done(first.started_at)
        finish["$unset"] = unset("claimTokens", "run", "startedAt", "lastError", "headOf")
        start = _started(first, {"$literal": worker}, until) | {
            "status": Status.CLAIMED,
            "headOf": "$line",
            "waitingIn": "$$REMOVE",
            "claimTokens": [first.token],
            "startedBy": first.token,
            "attempts": {"$add": ["$attempts", 1]},
        }
        # A delivery that was tried since the worker read it has other counts, and is left alone.
        attempts = _ids_by(
            "attempts", [{"_id": r.delivery_id, "attempts": r.attempt - 1} for r in successors]
        )
        starts: list[tuple[Document, Update]] = [
            ({"_id": among(ids), "waitingIn": PRESENT, "attempts": made}, [{"$set": start}])
            for made, ids in attempts.items()
        ]
        end_claims = _finished_with_claim([run.delivery_id for run in done])
        writes = self._aimed([(_running(done), finish), *starts, end_claims])
        try:
            in_turn = [UpdateMany(*write, hint=BY_ID) for write in writes]
            matched = self._deliveries.bulk_write(in_turn).matched_count
        except BulkWriteError as error:
            duplicates_in(error)  # The unique index refused a second head of some line.
            matched = 0
            self._write([end_claims])
        return self._still_ours(successors, matched == 3 * len(done))

    def finish_in_transaction(self, run: Run, now: datetime) -> Write:
        """If this write matches nothing, the caller must abort its transaction."""
        query = _running([run]) | ({"bucket": run.bucket} if self._shards.is_cluster else {})
        return Write(self._deliveries.name, query, _to_done(now), False)

    # Recovery's transitions. It passes rows as it read them, so a write also requires the same run.

    def reset_if_expired(self, rows: Sequence[DeliveryRow], now: datetime) -> int:
        """`dueAt` stays, so the delivery does not wait behind its endpoint's backlog again."""
        started = _to_waiting(None, delivery.VANISHED, "crashes")
        return self._take_over(rows, now, _to_waiting(), started)

    def fail_if_expired(
        self, rows: Sequence[DeliveryRow], now: datetime, reason: Reason, error: str
    ) -> set[str]:
        started = _to_failed(now, reason, error, "crashes")
        self._take_over(rows, now, _to_failed(now, reason, error), started)
        ids = among(row["_id"] for row in rows)
        return self._ids({"_id": ids, "status": Status.FAILED, "reason": reason})

    def reserve_if_expired(
        self, rows: Sequence[DeliveryRow], token: str, now: datetime
    ) -> set[str]:
        """Let a message with `token` start these claims, which stay expired. Returns their ids."""
        # The earlier messages may only be slow, so they stay valid. The oldest never give way:
        # they are nearest their turn, and a full queue refuses the later ones.
        oldest = {"$slice": ["$claimTokens", MAX_TOKENS // 2]}
        rest = {"$slice": ["$claimTokens", MAX_TOKENS // 2, MAX_TOKENS]}
        newest = {"$slice": [{"$concatArrays": [rest, [token]]}, -(MAX_TOKENS // 2)]}
        unstarted = [{"$set": {"claimTokens": {"$concatArrays": [oldest, newest]}}}]
        # This fences off the run that vanished. The next run is a new attempt.
        started = {
            "$set": {"claimTokens": [token], "lastError": delivery.VANISHED},
            "$unset": unset("run"),
            "$inc": {"crashes": 1, "attempts": 1},
        }
        self._take_over(rows, now, unstarted, started)
        return self._ids({"_id": among(row["_id"] for row in rows), "claimTokens": token})

    def refresh_if_reserved(
        self, ids: Sequence[str], token: str, now: datetime, until: datetime
    ) -> set[str]:
        """Refresh the claims whose new message is out. Returns those that now go on with it."""
        reserved = {"claimTokens": token, "run": ABSENT}
        update = {"$set": {"claimExpiresAt": until}}
        if self._update(ids, reserved | _expired(now), update) == len(ids):
            return set(ids)
        # A claim that an earlier message has started is live too, but not through `token`.
        waiting = reserved | {"claimExpiresAt": {"$gt": now}}
        return self._ids({"_id": among(ids), "$or": [waiting, {"startedBy": token}]})

    def tidy_if_finished(self, ids: Sequence[str]) -> None:
        """End the claims that a failover left in the middle of `finish_and_start_next`."""
        self._write([_finished_with_claim(ids)])

    def tidy_if_reserved(self, ids: Sequence[str], token: str) -> None:
        """Remove what the vanished run left, unless a new run has written over it."""
        query = {"claimTokens": token, "run": ABSENT, "worker": PRESENT}
        self._update(ids, query, {"$unset": unset(*_RUN_FIELDS)})

    # An operator's transitions. Each returns how many deliveries it changed.

    def replay_if_finished(
        self,
        ids: Sequence[str],
        status: Status,
        now: datetime,
        *,
        include_cancelled: bool = False,
        in_portal: bool = False,
    ) -> int:
        """Reopen those that are still in `status`, with fresh attempts and no expiry."""
        waits = {"$and": ["$line", {"$not": "$headOf"}]}
        # One that was never tried still has its event's `notBefore` as its `dueAt`.
        is_early = {"$and": [{"$eq": ["$attempts", 0]}, {"$gt": ["$dueAt", now]}]}
        cleared = ("finishedAt", "reason", "failures", "crashes", "ownFaults", "expiresAt", "sole")
        reopen = {
            "status": Status.PENDING,
            "dueAt": {"$cond": [is_early, "$dueAt", now]},
            "lane": {"$cond": [waits, "$$REMOVE", OWN_LANE]},
            "waitingIn": {"$cond": [waits, "$line", "$$REMOVE"]},
            "settleAt": now,
            "revision": {"$add": ["$revision", 1]},
        } | dict.fromkeys((*cleared, *_CLAIM_FIELDS), "$$REMOVE")
        query: Document = {"status": status, "finishedAt": PRESENT}
        if not include_cancelled:
            query["reason"] = {"$ne": Reason.CANCELLED}
        elif in_portal:
            query["$nor"] = [CANCELLED_BY_STAFF]
        update = [{"$set": reopen}]
        # Ordered ones go strictly in turn: the poller may send each as soon as it is open.
        reopened = 0
        for own in self._shards.located(self._deliveries, {"_id": among(ids)} | query):
            ordered = self._deliveries.find(own | {"line": PRESENT}, ["_id"], hint=BY_ID)
            if in_turn := [UpdateOne(own | row, update) for row in ordered.sort(["seq", "event"])]:
                reopened += self._deliveries.bulk_write(in_turn).matched_count
            reopened += update_each(self._deliveries, [(own | {"line": ABSENT}, update)])
        return reopened

    def hasten_if_retrying(self, ids: Sequence[str], now: datetime) -> int:
        """Make those that wait for a retry due now. One that waits for `notBefore` stays."""
        query = {"lane": PRESENT, "attempts": {"$gt": 0}, "dueAt": {"$gt": now}}
        return self._update(ids, query, {"$set": {"dueAt": now}})

    def cancel_unless_running(
        self, ids: Sequence[str], now: datetime, *, in_portal: bool = False
    ) -> int:
        """Cancelling a FAILED head releases its line."""
        is_open = {"status": among([Status.PENDING, Status.CLAIMED]), "run": ABSENT}
        blocks = {"status": Status.FAILED, "headOf": PRESENT, "reason": {"$ne": Reason.CANCELLED}}
        update = _to_failed(now, Reason.CANCELLED, delivery.CANCELLED)
        update["$set" if in_portal else "$unset"]["cancelledInPortal"] = True
        return self._update(ids, {"$or": [is_open, blocks]}, update)

    # Settling. A delivery that changed since it was read has a new `settleAt` that covers it.

    def settle_again(self, ids: Collection[str], now: datetime) -> None:
        self._update(ids, {}, _to_unsettled(now))

    def settle_blocked_lines(self, endpoint_id: str, at: datetime) -> None:
        """Call it for an endpoint that is deleted by then, or no longer blocks on failure."""
        query = {"headOf": ids_under(endpoint_id), "status": Status.FAILED}
        blocking = self._ids(query, "head")
        self._update(blocking, {"status": Status.FAILED}, _to_unsettled(at))

    def release_heads(self, rows: Sequence[DeliveryRow]) -> None:
        self._update_if_unchanged(rows, {"$unset": unset("headOf")})

    def mark_settled(self, rows: Sequence[DeliveryRow]) -> None:
        self._update_if_unchanged(rows, {"$unset": unset("settleAt")})

    def settle_later(self, rows: Sequence[DeliveryRow], time: datetime) -> None:
        self._update_if_unchanged(rows, {"$set": {"settleAt": time}})

    def _update_if_unchanged(self, rows: Sequence[DeliveryRow], update: Document) -> None:
        groups = _ids_by("revision", rows).items()
        self._write([({"_id": among(ids), "revision": key}, update) for key, ids in groups])

    def _take_over(
        self, rows: Sequence[DeliveryRow], now: datetime, unstarted: Update, started: Update
    ) -> int:
        # The attempts go on record first, so that no crash leaves one unrecorded.
        self._attempts.note_interrupted([row for row in rows if "run" in row])
        return self._write(
            [
                ({"_id": among(ids), "run": run} | _expired(now), started if run else unstarted)
                for run, ids in _ids_by("run", rows).items()
            ]
        )

    def _still_ours(self, runs: Sequence[Run], all_matched: bool) -> set[str]:
        return {run.delivery_id for run in runs} if all_matched else self._ids(_running(runs))

    def _update_some(self, query: Document, index: str, limit: int, update: Update) -> int:
        if ids := self._ids(query, index, limit):
            self._update(ids, query, update)
        return len(ids)

    def _update(self, ids: Collection[str], query: Document, update: Update) -> int:
        return self._write([({"_id": among(ids)} | query, update)] if ids else [])

    def _write(self, writes: Sequence[tuple[Document, Update]]) -> int:
        return update_each(self._deliveries, self._aimed(writes))

    def _aimed(self, writes: Sequence[tuple[Document, Update]]) -> list[tuple[Document, Update]]:
        split = self._shards.delivery_writes
        return [(own, update) for query, update in writes for own in split(query)]

    def _ids(self, query: Document, index: str = BY_ID, limit: int = 0) -> set[str]:
        parts = self._shards.delivery_reads("_id", query["_id"]["$in"]) if index == BY_ID else [{}]
        find = partial(self._deliveries.find, limit=limit, batch_size=limit, hint=index)
        return {row["_id"] for part in parts for row in find(query | part, ["_id"])}


def _unstarted(claims: Iterable[Claim]) -> list[Document]:
    """One condition for each token, which matches the claims that its messages may still start."""
    by_token: dict[str, list[str]] = {}
    for claim in claims:
        by_token.setdefault(claim.token, []).append(claim.delivery_id)
    return [
        {"_id": among(ids), "status": Status.CLAIMED, "claimTokens": token, "run": ABSENT}
        for token, ids in by_token.items()
    ]


def _running(runs: Sequence[Run]) -> Document:
    ids, run_ids = among(run.delivery_id for run in runs), among({run.id for run in runs})
    return {"_id": ids, "status": Status.CLAIMED, "run": run_ids}


def _started(run: Run, worker: object, until: datetime) -> Document:
    return {"run": run.id, "worker": worker, "startedAt": run.started_at, "claimExpiresAt": until}


def _finished_with_claim(ids: Sequence[str]) -> tuple[Document, Update]:
    query = {"_id": among(ids), "status": Status.DONE, "claimExpiresAt": PRESENT}
    return query, {"$unset": unset(*_CLAIM_FIELDS)}


def _expired(now: datetime) -> Document:
    return {"status": Status.CLAIMED, "claimExpiresAt": {"$lte": now}}


def _decided(decision: Decision, now: datetime) -> Update:
    if decision.reason:
        return _to_failed(now, decision.reason, decision.error or "", decision.counter)
    if decision.status is Status.DONE:
        return _to_done(now)
    is_hand_back = not decision.wait and not decision.counter
    due = None if is_hand_back else now + timedelta(seconds=decision.wait)
    return _to_waiting(due, decision.error, decision.counter)


def _to_done(now: datetime) -> Document:
    return {
        "$set": {"status": Status.DONE, "finishedAt": now, "settleAt": now},
        "$unset": unset(*_CLAIM_FIELDS, "lastError"),
        "$inc": {"revision": 1},
    }


def _to_failed(now: datetime, reason: Reason, error: str, counter: str | None = None) -> Document:
    ended = {"status": Status.FAILED, "reason": reason, "lastError": error, "finishedAt": now}
    return {
        "$set": ended | {"settleAt": now},
        "$unset": unset(*_CLAIM_FIELDS, "lane", "waitingIn"),
        "$inc": {"revision": 1} | ({counter: 1} if counter else {}),
    }


def _to_waiting(
    due: datetime | None = None, error: str | None = None, counter: str | None = None
) -> Update:
    """Without `due` it keeps its place. A head stays the head, so nothing overtakes a retry."""
    fields: Document = {"status": Status.PENDING, "lane": OWN_LANE, "dueAt": due or "$dueAt"}
    if error:
        fields["lastError"] = {"$literal": error}
    if counter:
        fields[counter] = {"$sum": [f"${counter}", 1]}
    return [{"$set": fields}, {"$unset": _CLAIM_FIELDS}]


def _to_unsettled(at: datetime) -> Document:
    return {"$set": {"settleAt": at}, "$inc": {"revision": 1}}


def _ids_by(field: str, rows: Sequence[DeliveryRow]) -> dict[object, list[str]]:
    groups: dict[object, list[str]] = {}
    for row in rows:
        groups.setdefault(row.get(field), []).append(row["_id"])
    return groups
