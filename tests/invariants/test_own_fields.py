"""A producer's fields may have the names of ours."""

from datetime import UTC, datetime

from tests.invariants.rig import event

COLLIDING = [
    {"outbox": True},
    {"outbox": []},
    {"outbox": [{"origin": "a", "revision": 1}]},
    {"outbox": {"origin": "checkout"}},
    {"outbox": {"origin": "é" * 24}},
    {"outbox": {"origin": 5}},
    {"outbox": {"revision": "v2"}},
    {"outbox": {"revision": float("nan")}},
    {"outbox": {"receivedAt": "yesterday", "eventId": "plain", "tenant": 3}},
    {"claimToken": 1, "claimExpiresAt": "never", "lastError": [], "finishedAt": 0},
    {"retainFrom": datetime(2001, 1, 1, tzinfo=UTC)},
]


def test_fields_named_like_ours_change_nothing(rig):
    events = [event(f"odd-{n}", **fields) for n, fields in enumerate(COLLIDING)]
    rig.events.insert_many([*events, event("plain")])
    rig.remove_finished()

    assert len(rig.drain()) == len(events) + 1
    assert set(rig.statuses().values()) == {"DONE"}
    assert all(isinstance(row["outbox"]["receivedAt"], datetime) for row in rig.events.find())
