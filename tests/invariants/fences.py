"""Ways to break the store from a test: each takes one condition out of the queries that have it."""

from outbox.dispatch.intake import Intake
from outbox.dispatch.partitions import Partition
from outbox.store.deliveries import states
from outbox.store.deliveries.queries import DeliveryQueries
from outbox.store.events import retention


def _without(query, field):
    return {name: value for name, value in query.items() if name != field}


def _drop_from(module, function, field):
    def remove(monkeypatch):
        fenced = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *args: _without(fenced(*args), field))

    return remove


def _unfence_the_start(monkeypatch):
    write = states.update_each

    def update_each(collection, writes):
        def starts(update):
            return isinstance(update, dict) and "startedBy" in update.get("$set", ())

        return write(collection, [(_without(q, "run") if starts(u) else q, u) for q, u in writes])

    monkeypatch.setattr(states, "update_each", update_each)


def _start_what_runs(monkeypatch):
    def startable(queries, ids, run_id):
        return [_without(row, "run") for row in queries.read(ids) if row["status"] == "CLAIMED"]

    _unfence_the_start(monkeypatch)
    monkeypatch.setattr(DeliveryQueries, "startable", startable)


def _route_out_of_turn(monkeypatch):
    monkeypatch.setattr(Intake, "_in_turn", lambda intake, claim, events: events)


def _claim_for_any_partition(monkeypatch):
    monkeypatch.setattr(Partition, "owns", lambda partition, tenant: True)
    monkeypatch.setattr(Partition, "deliveries", {})


def _replay_without_keeping(monkeypatch):
    monkeypatch.setattr(retention.Retention, "keep", lambda self, ids, now: self._stored(ids))


REMOVALS = {
    "first to start": _start_what_runs,
    "first to write the start": _unfence_the_start,
    "own partition": _claim_for_any_partition,
    "own run": _drop_from(states, "_running", "run"),
    "still expired": _drop_from(states, "_expired", "claimExpiresAt"),
    "in turn": _route_out_of_turn,
    "kept first": _replay_without_keeping,
}
