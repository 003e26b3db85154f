"""What a transactional handler does without `session=` joins its transaction, or is refused."""

import asyncio

import pytest
from celery import Celery
from pymongo import AsyncMongoClient, MongoClient

from outbox import AsyncOutbox, NewEvent, Outbox, handler
from tests.support.celery_state import celery_state  # noqa: F401
from tests.support.dispatching import event


def fail_three_times(event):
    if event.attempt <= 3:
        raise RuntimeError("not yet")


def published(db):
    return sorted(row["routingKey"] for row in db.outbox_events.find())


def test_calls_without_a_session_take_effect_once(db, outbox, drain):
    @handler("ledger", keys="paid", transactional=True)
    def book(event, session):
        session.client[db.name].ledger.insert_one({})
        outbox.publish("booked")
        outbox.publish_many([NewEvent("many")])
        outbox.publish("with_session", session=session)
        assert db.ledger.count_documents({}) == 0  # Another client still works, and stands apart.
        fail_three_times(event)

    outbox.publish("paid")
    drain(finish=True)
    assert published(db) == ["booked", "many", "paid", "with_session"]
    assert db.ledger.count_documents({}) == 1


def test_an_async_handlers_calls_join_too(db, mongo_url, outbox, drain):
    @handler("ledger", keys="paid", transactional=True)
    async def book(event, session):
        await session.client[db.name].ledger.insert_one({})
        async with AsyncMongoClient(mongo_url) as client:
            await asyncio.create_task(AsyncOutbox(client[db.name]).publish("booked"))
        fail_three_times(event)

    outbox.publish("paid")
    drain(finish=True)
    assert (published(db), db.ledger.count_documents({})) == (["booked", "paid"], 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_outbox_that_cannot_join_is_refused(db, mongo_url, outbox, drain, is_async):
    async def awaiting(event, session):
        outbox.publish("booked")

    def plain(event, session):
        with MongoClient(mongo_url.replace("127.0.0.1", "localhost")) as other_hosts:
            Outbox(other_hosts[db.name]).publish("booked")

    handler("ledger", keys="paid", transactional=True)(awaiting if is_async else plain)
    outbox.publish("paid", event_id="e")
    drain(max_attempts=1)
    assert "would outlive a rollback" in event(db, "e")["lastError"]
    assert "booked" not in published(db)


@pytest.mark.usefixtures("celery_state")
def test_delay_is_refused_in_a_transaction_and_works_outside(db, outbox, drain, redis_url):
    with Celery(broker=redis_url, set_as_current=False) as app:
        mail = app.signature("mail")
        handler("ledger", keys="paid", transactional=True)(lambda event, session: mail.delay())
        handler("plain", keys="paid")(lambda event: mail.delay())
        outbox.publish("paid", event_id="e")
        drain(finish=True, max_attempts=3)
        with app.connection() as broker:
            assert broker.default_channel.client.llen("celery") == 1
    assert "outbox.enqueue" in event(db, "e")["lastError"]
