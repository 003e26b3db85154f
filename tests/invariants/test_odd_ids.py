"""A producer may use any `_id`."""

from datetime import UTC, datetime
from uuid import UUID

from bson import Binary, DatetimeMS, DBRef, Decimal128, Int64, MaxKey, MinKey, Timestamp

from outbox.model.reply import Outcome
from outbox.store.events.states import EventClaim
from tests.invariants.rig import event
from tests.support.dispatching import claim_events

IDS = [
    *(None, True, 1, Int64(2**60), 1.5, 1e15, float("nan"), float("inf"), Decimal128("2.50")),
    *("$status", b"\x00\xff", Binary.from_uuid(UUID(int=7)), Timestamp(5, 1), MinKey(), MaxKey()),
    *(datetime(2030, 1, 1, tzinfo=UTC), DatetimeMS(2**62), DBRef("orders", 1)),
    *({}, {"a": 1, "b": [2]}, {"b": [2], "a": 1}, {"a": float("nan")}),
]


def test_every_type_of_id_is_recovered_delivered_and_removed(rig):
    rig.events.insert_many([event(f"e{n}", _id=id_) for n, id_ in enumerate(IDS)])
    now = rig.clock.now()
    claim_events(rig.store, EventClaim("0" * 24, now, now), 100)
    assert rig.recover(rig.broker).reset == len(IDS)

    assert len(rig.drain()) == len(IDS)
    assert set(rig.statuses().values()) == {"DONE"}

    rig.remove_finished()
    assert [c.count_documents({}) for c in (rig.events, rig.deliveries, rig.attempts)] == [0, 0, 0]


def test_an_id_stands_in_for_the_event_id(rig):
    ids = [5, 1e15, Binary.from_uuid(UUID(int=7)), {"a": 1}]
    rig.events.insert_many([{"_id": id_, "routingKey": "order.paid"} for id_ in ids])

    assert set(rig.drain()) == {"5", str(10**15), str(UUID(int=7)), '{"a":1}'}


def test_retention_keeps_a_replayed_event_whatever_its_id(rig):
    rig.events.insert_many([event(f"e{n}", _id=id_) for n, id_ in enumerate(IDS)])
    rig.drain(Outcome.REJECTED)
    rig.store.deliveries.replay_if_finished(
        rig.deliveries.distinct("_id"), "FAILED", rig.clock.now()
    )

    rig.remove_finished()

    assert len(rig.drain()) == len(IDS)
