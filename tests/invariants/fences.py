"""Ways to break the store from a test: each takes one condition out of the queries that have it."""

from pymongo import UpdateMany

from outbox.dispatch import intake
from outbox.store.deliveries import states
from outbox.store.events import retention


def _without(query, field):
    return {name: value for name, value in query.items() if name != field}


def _drop_from(module, function, field):
    def remove(monkeypatch):
        fenced = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *args: _without(fenced(*args), field))

    return remove


def _start_what_runs(monkeypatch):
    def update(query, change, **options):
        starts = "startedBy" in change.get("$set", ())
        return UpdateMany(_without(query, "run") if starts else query, change, **options)

    monkeypatch.setattr(states, "UpdateMany", update)


def _start_one_that_runs(monkeypatch):
    fenced = states.update_and_read
    monkeypatch.setattr(
        states,
        "update_and_read",
        lambda it, query, *rest: fenced(it, _without(query, "run"), *rest),
    )


def _route_out_of_turn(monkeypatch):
    monkeypatch.setattr(intake, "_in_turn", lambda store, settings, blocked, events, token: events)


def _remove_what_is_open(monkeypatch):
    monkeypatch.setattr(retention, "_CLOSED", {"attempts": {"$exists": True}})


REMOVALS = {
    "first to start": _start_what_runs,
    "first to start a lone claim": _start_one_that_runs,
    "own run": _drop_from(states, "_running", "run"),
    "still expired": _drop_from(states, "_expired", "claimExpiresAt"),
    "in turn": _route_out_of_turn,
    "closed": _remove_what_is_open,
}
