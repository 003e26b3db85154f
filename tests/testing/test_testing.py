"""The helpers that users test with."""

from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from bson import ObjectId
from celery import Celery

from outbox import ConfigurationError, InvalidInput, Outbox, handler
from outbox.testing import assert_enqueued, assert_not_published, assert_published, drain, published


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


@pytest.mark.parametrize("key", [42, ObjectId(), uuid4()], ids=lambda key: type(key).__name__)
def test_a_key_is_found_as_the_producer_gave_it(db, outbox, key):
    keys = {"event_id": key, "ordering_key": key}
    outbox.publish("order.paid", tenant=key, **keys)
    with pytest.raises(AssertionError, match="found 1"):
        assert_not_published(db, tenant=key, **keys)
    app = Celery(broker="memory://", set_as_current=False)
    outbox.enqueue(app.signature("invoice"), **keys)
    assert_enqueued(db, "invoice", **keys)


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


def test_part_of_a_payload_is_enough(db, outbox):
    outbox.publish(
        "a", {"id": 1, "lines": [{"sku": "x", "n": 2}], "to": {"city": "Oslo", "zip": 1}}
    )
    outbox.publish("a", b"\xff")
    assert_published(db, "a", payload_contains={"to": {"city": "Oslo"}, "lines": [{"sku": "x"}]})
    for other in ({"to": {"city": "Bern"}}, {"lines": []}, {"absent": None}):
        assert_not_published(db, payload_contains=other)


def test_drain_reports_what_it_left_unrouted(db, outbox):
    handler("mail", keys="order.*")(lambda event: None)
    outbox.publish("user.made", event_id="unbound")
    assert drain(db).unrouted == ("unbound",)
    assert drain(db).unrouted == ()


def test_retry_now_runs_each_retry_once_and_leaves_scheduled_events(db, outbox):
    calls = []
    handler("mail", keys="#")(lambda event: calls.append(event.event_id) or 1 / 0)
    outbox.publish("a", event_id="now")
    outbox.publish("a", event_id="later", not_before=timedelta(hours=1))
    for retry_now in (False, False, True, True):
        drain(db, retry_now=retry_now, retry_initial="1h", breaker_threshold=2)
    assert calls == ["now"] * 3


def test_a_wrong_kind_of_database_is_named(db):
    with pytest.raises(ConfigurationError, match="cannot use this MongoClient: give a database"):
        published(db.client)


def test_events_are_checked_against_the_schemas_of_the_catalogue(db, admin, outbox):
    admin.event_types.put("order.paid", schema={"type": "object", "required": ["cents"]})
    outbox.publish("order.paid", {"cents": 1})
    outbox.publish("order.sent", "anything")
    assert len(published(db)) == 2
    outbox.publish("order.paid", {"euros": 1}, event_id="evt_bad")
    for check in (published, drain):
        with pytest.raises(AssertionError, match=r"evt_bad.*'cents' is a required"):
            check(db)
    assert_published(db, "order.sent")
