"""`enqueue`: what is stored, and what the application's broker gets."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from bson import ObjectId
from celery import Celery, chord, group, shared_task
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient

from outbox import AsyncOutbox, ConfigurationError, InvalidEvent, InvalidInput, NewEvent, handler
from outbox.celery import install
from outbox.testing import assert_enqueued, assert_not_enqueued, assert_not_published, enqueued
from tests.support.celery_state import celery_state  # noqa: F401
from tests.support.waiting import wait_for


@pytest.fixture
def app(celery_state, redis_url):  # noqa: F811
    with Celery("shop", broker=redis_url, backend=redis_url) as app:
        install(app)
        yield app


@pytest.fixture
def invoice(app):
    @app.task(name="invoice", shared=False)
    def invoice(order, copy=False):
        return order

    return invoice


def nothing():
    pass


def taken(app, queue="celery"):
    with app.connection_for_read() as connection:
        return list(iter(lambda: connection.default_channel.basic_get(queue, True), None))


def test_a_task_is_sent_only_if_its_transaction_commits(db, outbox, drain, app, invoice):
    app.conf.task_routes = {"invoice": {"queue": "billing"}}
    signature = invoice.s(42, copy=True).set(headers={"by": "ada"})
    with db.client.start_session() as session:
        with session.start_transaction():
            outbox.enqueue(signature, session=session)
            session.abort_transaction()
        assert_not_enqueued(db)
        with session.start_transaction():
            task_id = outbox.enqueue(signature, session=session)
    assert signature.id is None
    assert_enqueued(db, invoice, args=[42], kwargs={"copy": True}, task_id=task_id)
    assert_not_published(db)
    with pytest.raises(AssertionError, match=r"(?s)found 0.*invoice \(42,\) \{'copy': True\}"):
        assert_enqueued(db, "invoice", args=[43])
    assert drain().succeeded == (task_id,)
    (message,) = taken(app, "billing")
    assert message.payload[:2] == [[42], {"copy": True}]
    assert (message.headers["id"], message.headers["by"]) == (task_id, "ada")


@pytest.mark.parametrize("canvas", ["task", "chain", "group", "chord", "chain with a group"])
def test_ids_are_the_same_on_every_attempt_and_every_call(
    db, outbox, drain, app, invoice, monkeypatch, canvas
):
    one, both = invoice.s(1), group(invoice.s(1), invoice.s(2))
    signature = {
        "task": one,
        "chain": one | invoice.s() | invoice.s(),
        "group": both,
        "chord": chord([invoice.s(1), invoice.s(2)], invoice.s()),
        "chain with a group": one | both | invoice.s(),
    }[canvas]
    task_id = outbox.enqueue(signature, event_id="order-1")
    assert outbox.enqueue(signature, event_id="order-1") == task_id
    results, apply_async = [], type(signature).apply_async

    def lose_the_first_answer(self, *args, **options):
        result = apply_async(self, *args, **options)
        if not (args or options) and self.subtask_type == signature.subtask_type:
            results.append(result.id)
            if len(results) == 1:
                raise ConnectionError
        return result

    monkeypatch.setattr(type(signature), "apply_async", lose_the_first_answer)
    drain(finish=True)
    assert results == [task_id, task_id]
    ids = [message.headers["id"] for message in taken(app)]
    assert ids[: len(ids) // 2] == ids[len(ids) // 2 :] != []
    assert set(ids) <= {task.task_id for task in enqueued(db)}


def test_a_countdown_waits_in_mongodb_and_counts_from_the_call(db, outbox, drain, app, invoice):
    began = datetime.now(UTC)
    outbox.enqueue(invoice.s(1).set(countdown=3600))
    outbox.enqueue(invoice.s(2).set(eta=began + timedelta(hours=1)) | invoice.s())
    soon = outbox.enqueue(invoice.s(3).set(countdown=0.2, expires=600))
    ended = datetime.now(UTC)
    assert wait_for(lambda: drain().succeeded) == (soon,)
    (message,) = taken(app)
    for name, seconds in (("eta", 0.2), ("expires", 600)):
        called = datetime.fromisoformat(message.headers[name]) - timedelta(seconds=seconds)
        assert began <= called <= ended


def test_the_tasks_serializer_applies_if_the_app_accepts_it(db, outbox, drain, app, invoice):
    order = ObjectId()
    with pytest.raises(InvalidEvent, match="'json' cannot write the task invoice"):
        outbox.enqueue(invoice.s(order))
    invoice.serializer = "pickle"
    outbox.enqueue(invoice.s(order))
    assert len(drain().failed) == 1
    assert "add it to accept_content" in db.outbox_events.find_one()["lastError"]
    app.conf.accept_content = ["pickle"]
    outbox.enqueue(invoice.s(order))
    drain()
    (message,) = taken(app)
    message.accept = {"application/x-python-serialize"}
    assert list(message.payload[0]) == [order]


def test_an_ordering_key_orders_the_hand_over(mongo_url, drain, app, invoice):
    async def enqueue_all():
        async with AsyncMongoClient(mongo_url) as client:
            outbox = AsyncOutbox(client.get_default_database())
            return [await outbox.enqueue(invoice.s(n), ordering_key="k") for n in range(5)]

    task_ids = asyncio.run(enqueue_all())
    drain()
    assert [message.headers["id"] for message in taken(app)] == task_ids


def test_the_task_of_another_app_is_not_sent_to_this_one(db, outbox, drain, app):
    other = Celery("other", broker="memory://", set_as_current=False)
    outbox.enqueue(other.task(nothing, name="theirs", shared=False).s())
    assert len(drain().failed) == 1
    assert "belongs to the Celery app 'other'" in db.outbox_deliveries.find_one()["lastError"]
    assert taken(app) == []


def test_a_shared_task_in_a_handler_reaches_the_app(outbox, drain, app):
    task = shared_task(name="shared by a handler")(nothing)
    handler("mail", keys="#")(lambda event: task.delay())
    outbox.publish("a")
    drain()
    assert [message.headers["task"] for message in taken(app)] == ["shared by a handler"]


def test_mistakes_are_named_before_anything_is_stored(db, mongo_url, outbox, invoice):
    for wrong, named in [
        (invoice, r"write my_task\.s"),
        (invoice.s(), "do not fit the task invoice: missing"),
        (invoice.s(1).set(eta=5), "eta cannot be 5"),
        (invoice.s("x" * 2**20), "OUTBOX_MAX_PAYLOAD"),
    ]:
        with pytest.raises(InvalidEvent, match=named):
            outbox.enqueue(wrong)
    for forged in ({"tenant": "outbox.tasks"}, {"exchange": "outbox.tasks"}):
        with pytest.raises(InvalidEvent, match="reserved"):
            outbox.publish("invoice", **forged)
        with pytest.raises(InvalidEvent, match="reserved"):
            outbox.publish_many([NewEvent("a"), NewEvent("invoice", **forged)])
        with pytest.raises(InvalidInput, match="reserved"):
            handler("spy", keys="#", **forged)
    with pytest.raises(ConfigurationError, match=r"Motor.*AsyncMongoClient"):
        AsyncOutbox(AsyncIOMotorClient(mongo_url, connect=False)["shop"])
    assert db.outbox_events.count_documents({}) == 0
