"""A document that leaves no room for our fields fails alone."""

import bson
import pytest

from outbox.dispatch.notices import announce_failed_events
from tests.invariants.rig import event

MAX_DOCUMENT = 16 * 1024 * 1024


def filled(document, room):
    document["own"] = b""
    document["own"] = bytes(MAX_DOCUMENT - room - len(bson.encode(document)))
    return document


@pytest.mark.parametrize("room", [0, 250])
def test_a_document_at_the_size_limit_fails_and_the_others_go_on(rig, room):
    huge = filled(event("huge", _id=1, notBefore="soon", orderingKey="k"), room)
    rig.events.insert_many([huge, event("next", _id=2, orderingKey="k")])

    assert rig.drain() == ["next"]
    notice = rig.events.find_one({"routingKey": "outbox.event.failed"})["eventId"]
    assert rig.statuses() == {"huge": "FAILED", "next": "DONE", notice: "UNROUTED"}


def test_huge_ids_fail_and_the_others_go_on(rig):
    rig.events.insert_many([event(f"huge-{n}", _id=f"{n}{'x' * 2**20}") for n in range(17)])
    rig.events.insert_one(event("plain"))

    assert rig.drain() == ["plain"]
    assert rig.events.count_documents({"status": "FAILED", "lastError": {"$regex": "^_id"}}) == 17
    now = rig.clock.now()
    while rig.store.retention.unannounced(100):
        announce_failed_events(rig.store, rig.settings, now)
    for _ in range(17):
        rig.store.retention.remove_events(now, now, 100, dead_letters=True)
    assert rig.events.count_documents({"status": "FAILED"}) == 0
