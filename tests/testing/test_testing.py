"""The helpers that users test with."""

from decimal import Decimal

import pytest

from outbox import InvalidInput, Outbox, handler
from outbox.testing import assert_not_published, assert_published, drain, published


def test_published_events_are_found_by_pattern_and_fields(db, outbox):
    outbox.publish("order.paid", {"total": Decimal("19.90")}, event_id="a", ordering_key="k")
    db.outbox_events.insert_one({"routingKey": "order.sent", "payload": "not JSON"})
    assert len(published(db, "order.*")) == 2
    (event,) = assert_published(
        db, "order.*", payload={"total": Decimal("19.90")}, ordering_key="k"
    )
    assert event.event_id == "a"
    assert_published(db, "#", payload="not JSON")
    assert_not_published(db, "user.#")
    with pytest.raises(InvalidInput, match="event_id"):
        published(db, eventId="a")


def test_a_failed_assertion_shows_what_was_there(db, outbox):
    outbox.publish("order.paid", {"n": 1}, event_id="evt_1")
    with pytest.raises(AssertionError, match=r"(?s)found 0.*order\.paid evt_1 .*\"n\":1"):
        assert_published(db, "order.paid", payload={"n": 2})
    with pytest.raises(AssertionError, match="found 1"):
        assert_not_published(db)


def test_drain_needs_only_a_database_and_follows_events_that_handlers_publish(db):
    @handler("ship", keys="order.paid", transactional=True)
    def ship(event, session):
        Outbox(session.client[db.name]).publish("order.sent", event_id="second", session=session)

    handler("mail", keys="order.sent")(lambda event: None)
    Outbox(db).publish("order.paid", event_id="first")
    assert drain(db).succeeded == ("first", "second")
