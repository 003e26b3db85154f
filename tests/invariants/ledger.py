"""The rules for claims, checked on each change to the store, whoever made it and however late."""

from collections import Counter, defaultdict
from typing import NamedTuple

from outbox.model.delivery import attempt_id
from outbox.model.reply import Outcome

FINISHED = ("DONE", "FAILED")


class Role(NamedTuple):
    """Who made a change."""

    name: str
    run: str | None = None  # a worker's
    messages: frozenset = frozenset()  # (delivery id, token), as a worker received them
    poller: object = None
    jobs: tuple = ()  # those that a worker is recording


class Ledger:
    """It knows only what was inserted, what the receivers answered, and what it saw change."""

    def __init__(self, rig, endpoints):
        self._rig = rig
        self._endpoints = endpoints  # by id
        self.inserted = {}  # by eventId, in the order of their commits
        self.replies = defaultdict(Counter)  # outcomes, by delivery id
        self.deliveries, self.events = {}, {}
        self._started = defaultdict(list)  # (token, attempt), by delivery id
        self._ids = {}  # delivery ids, by eventId and endpoint
        self._ended, self._replayed, self._cancelled = set(), set(), set()
        self._expired = Counter()  # runs that were taken from their worker

    def observe(self, role):
        before = self.deliveries
        self.deliveries = {row["_id"]: row for row in self._rig.deliveries.find()}
        for id_ in before.keys() - self.deliveries.keys():
            assert role.name == "retention", "a delivery vanished"
            assert before[id_]["status"] in FINISHED, "retention removed an open delivery"
        created = [row for id_, row in self.deliveries.items() if id_ not in before]
        for row in created:
            assert (row["eventId"], row["endpoint"]) not in self._ids, "a delivery was doubled"
            assert row["endpoint"] in self._bound(row["eventId"]), "a delivery was invented"
            self._ids[row["eventId"], row["endpoint"]] = row["_id"]
        for row in created:
            assert None not in self._earlier(row), "an event was routed past an earlier one"
        for id_, row in self.deliveries.items():
            if before.get(id_, row) != row:
                self._check_change(before[id_], row, role)
            self._check_delivery(row)
        self._check_events(role)

    def within_caps(self):
        claimed = [row for row in self.deliveries.values() if row["status"] == "CLAIMED"]
        counts = Counter(row["endpoint"] for row in claimed)
        return all(count <= self._endpoints[id_].cap for id_, count in counts.items())

    def check_the_end(self):
        attempts = {row["_id"] for row in self._rig.attempts.find()}
        for id_, row in self.deliveries.items():
            assert row["status"] in FINISHED, "a delivery was stranded"
            assert not row.keys() & {"settleAt", "headOf"}, "a delivery was never settled"
            if id_ not in self._replayed and row["eventId"] in self.events:
                made = {attempt_id(id_, number) for _, number in self._started[id_]}
                assert made <= attempts, "an attempt was not recorded"
                arrived = self.replies[id_][Outcome.SUCCEEDED]
                assert arrived <= 1 + self._expired[id_], "a duplicate without a fault"
        for event_id in self.inserted:
            ids = [self._ids.get((event_id, endpoint)) for endpoint in self._bound(event_id)]
            assert None not in ids, "an event was lost"
            left = {self.deliveries[id_]["status"] for id_ in ids if id_ in self.deliveries}
            if event_id in self.events and len(ids) == sum(id_ in self.deliveries for id_ in ids):
                expected = "UNROUTED" if not ids else "FAILED" if "FAILED" in left else "DONE"
                assert self.events[event_id]["status"] == expected, "an event has the wrong status"
        for row in self.events.values():
            assert row["status"] in (*FINISHED, "UNROUTED"), "an event was stranded"

    def _check_change(self, old, new, role):
        id_, run = new["_id"], old.get("run")
        assert new["attempts"] >= old["attempts"]
        successors = {
            (j.successor.run.delivery_id, j.successor.run.id) for j in role.jobs if j.successor
        }
        is_successor = (id_, new.get("run")) in successors
        if role.name == "worker" and not is_successor:
            assert role.run in (run, new.get("run")), "a write to a claim that is not its own"
        if run and new.get("run") != run and role.run != run:
            assert role.name == "recovery", "a running claim was taken"
            self._expired[id_] += 1
        if role.name == "recovery":
            assert old["status"] == "CLAIMED", "recovery touched what is not claimed"
            if not _is_tidied(old, new):
                assert old["claimExpiresAt"] <= self._rig.clock.time, "a live claim was taken"
            if not run and new["status"] == "CLAIMED":
                assert old["claimTokens"][0] in new["claimTokens"], "a queued message was voided"
        if new.get("run") not in (None, run):
            self._check_start(old, new, role, is_successor)
        if old["status"] in FINISHED and new["status"] != old["status"]:
            assert role.name == "replay", "a finished delivery was reopened"
            self._replayed.add(id_)
        if role.name == "cancel":
            self._cancelled.add(id_)

    def _check_start(self, old, new, role, is_successor):
        id_, token = new["_id"], new["startedBy"]
        if is_successor:
            assert "waitingIn" in old, "a worker went on with a delivery that was not waiting"
        else:
            assert token in old.get("claimTokens", ()), "a stale message started a claim"
            assert (id_, token) in role.messages
        assert all(token != t and new["attempts"] != n for t, n in self._started[id_]), (
            "a claim was started twice"
        )
        self._started[id_].append((token, new["attempts"]))
        if "line" not in new:
            return
        line = [row for row in self.deliveries.values() if row.get("line") == new["line"]]
        assert sum(row["status"] == "CLAIMED" for row in line) == 1, "two of one key at once"
        assert set(self._earlier(new)) <= self._ended, "an event overtook an earlier one"
        if self._endpoints[new["endpoint"]].blocks:
            failed = {row["_id"] for row in line if row["status"] == "FAILED"}
            assert failed <= self._cancelled, "a failure did not block its key"

    def _check_delivery(self, row):
        id_, status, settings = row["_id"], row["status"], self._rig.settings
        places = row.keys() & {"lane", "waitingIn"}
        assert len(places) == (status == "PENDING"), "nothing would ever claim it"
        assert ("claimExpiresAt" in row) == (status == "CLAIMED"), "nothing would ever recover it"
        replies = self.replies[id_]
        failures = replies[Outcome.FAILED] + replies[Outcome.REJECTED]
        assert row.get("failures", 0) <= failures, "a fault of ours counted as the endpoint's"
        assert row.get("crashes", 0) <= self._expired[id_], "an unstarted claim had a cost"
        if status == "DONE":
            assert replies[Outcome.SUCCEEDED], "DONE, but it never arrived"
        if status == "FAILED":
            causes = {
                "rejected": replies[Outcome.REJECTED],
                "exhausted": row.get("failures") == settings.max_attempts,
                "crashed": row.get("crashes") == settings.max_crashes,
                "cancelled": id_ in self._cancelled,
            }
            assert causes.get(row["reason"]), "FAILED without a cause"
            assert row["lastError"]
        if status in FINISHED:
            self._ended.add(id_)

    def _check_events(self, role):
        before = self.events
        rows = self._rig.events.find({"eventId": {"$in": list(self.inserted)}})
        self.events = {row["eventId"]: row for row in rows}
        for event_id, old in before.items():
            new = self.events.get(event_id)
            if new is None:
                assert role.name == "retention", "an event vanished"
            elif old["status"] == "CLAIMED" and new != old and role.name == "recovery":
                assert old["claimExpiresAt"] <= self._rig.clock.time, "a live claim was taken"
            elif old["status"] not in ("PENDING", "CLAIMED"):
                assert new["status"] not in ("PENDING", "CLAIMED"), "a routed event was reopened"
        for event_id, row in self.events.items():
            assert row["payload"] == self.inserted[event_id]["payload"]
            if row["status"] in FINISHED:
                ids = {self._ids.get((event_id, endpoint)) for endpoint in self._bound(event_id)}
                # A worker finishes an event first, once its only delivery has arrived.
                has_arrived = len(ids) == 1 and self.replies[min(ids)][Outcome.SUCCEEDED]
                assert ids <= self._ended or has_arrived, "an event ended before its deliveries"
        for row in self.deliveries.values():
            is_kept = row["eventId"] in self.events
            assert is_kept or row["status"] in FINISHED, "an open delivery has lost its event"
        for (event_id, _), id_ in self._ids.items():
            assert event_id not in self.events or id_ in self.deliveries, "a kept event lost a part"

    def _bound(self, event_id):
        document = self.inserted[event_id]
        return [
            id_
            for id_, endpoint in self._endpoints.items()
            if document["routingKey"] in endpoint.keys and document["tenant"] == endpoint.tenant
        ]

    def _earlier(self, delivery):
        """The deliveries that must go before this one, with None for each that does not exist."""
        key = self.inserted[delivery["eventId"]].get("orderingKey")
        for event_id, document in self.inserted.items():
            if key is None or event_id == delivery["eventId"]:
                return
            if document.get("orderingKey") == key and delivery["endpoint"] in self._bound(event_id):
                yield self._ids.get((event_id, delivery["endpoint"]))


def _is_tidied(old, new):
    """Recovery clears what a vanished run left only after it has refreshed the claim."""
    left = ("worker", "startedAt")
    return "run" not in old and new == {name: old[name] for name in old if name not in left}
