"""`enqueue`: what is stored, and how `drain` runs it."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import redis
from bson import ObjectId
from celery import Celery, Task, chord, group, shared_task, signals
from celery.backends.redis import RedisBackend
from celery.exceptions import Ignore, Reject
from kombu import Exchange, Queue
from kombu.common import Broadcast
from kombu.utils import json
from motor.motor_asyncio import AsyncIOMotorClient
from pydantic import BaseModel
from pymongo import AsyncMongoClient

from outbox import (
    AsyncOutbox,
    ConfigurationError,
    InvalidEvent,
    InvalidInput,
    NewEvent,
    Outbox,
    handler,
)
from outbox.celery import install, transaction
from outbox.endpoints.task.spec import options_of
from outbox.local.ports import free_port
from outbox.testing import assert_enqueued, assert_not_enqueued, assert_not_published, enqueued
from tests.support.celery_state import celery_state  # noqa: F401
from tests.support.waiting import wait_for


@pytest.fixture
def app(celery_state, redis_url):  # noqa: F811
    with Celery("shop", broker=redis_url, backend=redis_url) as app:
        install(app)
        yield app


@pytest.fixture
def ran():
    return []


@pytest.fixture
def invoice(app, ran):
    @app.task(name="invoice", shared=False, bind=True)
    def invoice(self, order, copy=False):
        ran.append(self.request)
        return order

    return invoice


class Order(BaseModel):
    number: int


def nothing():
    pass


def taken(app, queue="celery"):
    with app.connection_for_read() as connection:
        return list(iter(lambda: connection.default_channel.basic_get(queue, True), None))


def test_a_task_runs_only_if_its_transaction_commits(db, outbox, drain, app, invoice, ran):
    app.conf.task_routes = {"invoice": {"queue": "billing"}}
    app.conf.task_always_eager = True
    signature = invoice.s(42, copy=True).set(headers={"by": "ada"})
    with db.client.start_session() as session:
        with session.start_transaction():
            outbox.enqueue(signature, session=session)
            session.abort_transaction()
        assert_not_enqueued(db)
        with session.start_transaction():
            task_id = outbox.enqueue(signature, session=session)
    assert (signature.id, ran) == (None, [])
    assert_enqueued(db, invoice, args=[42], kwargs={"copy": True}, task_id=task_id)
    assert_not_published(db)
    with pytest.raises(AssertionError, match=r"(?s)found 0.*invoice \(42,\) \{'copy': True\}"):
        assert_enqueued(db, "invoice", args=[43])
    assert drain().succeeded == (task_id,)
    (request,) = ran
    assert (request.id, request.by, request.delivery_info["routing_key"]) == (
        task_id,
        "ada",
        "billing",
    )
    assert app.AsyncResult(task_id).result == 42


@pytest.mark.parametrize("canvas", ["task", "chain", "group", "chord", "chain with a group"])
def test_each_step_of_a_canvas_is_stored_and_runs_once(
    db, outbox, drain, app, invoice, ran, canvas
):
    one, both = invoice.s(1), group(invoice.si(1), invoice.si(2))
    signature, steps = {
        "task": (one, 1),
        "chain": (one | invoice.s() | invoice.s(), 3),
        "group": (both, 2),
        "chord": (chord([invoice.s(1), invoice.s(2)], invoice.s()), 3),
        "chain with a group": (one | both | invoice.s(), 4),
    }[canvas]
    task_id = outbox.enqueue(signature, event_id="order-1")
    assert outbox.enqueue(signature, event_id="order-1") == task_id
    assert len(enqueued(db)) == steps
    assert len(drain().succeeded) == len(ran) == steps
    assert task_id in (ran[-1].id, ran[-1].group)
    assert taken(app) == []
    outbox.enqueue(signature), outbox.enqueue(signature)
    assert len(drain().succeeded) == 2 * steps


def test_a_repeated_run_stores_its_steps_once(db, outbox, drain, admin, app, invoice, ran):
    first = invoice.s(1).set(link=invoice.s())
    outbox.enqueue(first | invoice.s())
    drain()
    oldest = db.outbox_deliveries.find_one(sort=[("_id", 1)])
    admin.deliveries.replay(oldest["_id"])
    drain()
    assert (len(ran), db.outbox_events.count_documents({})) == (4, 3)


def test_retries_wait_in_mongodb_and_the_last_failure_calls_the_errback(
    db, outbox, drain, app, invoice, ran
):
    tries = []

    @app.task(name="flaky", shared=False, bind=True, max_retries=2)
    def flaky(self, number):
        tries.append((number, self.request.retries))
        raise self.retry((number + 1,), exc=KeyError(number), countdown=3600)

    task_id = outbox.enqueue(flaky.s(5).on_error(invoice.si("undo")))
    drain(max_attempts=1)
    assert tries == [(5, 0)]
    assert db.outbox_deliveries.find_one()["dueAt"].year >= datetime.now(UTC).year
    drain(retry_now=True), drain(retry_now=True)
    assert tries == [(5, 0), (6, 1), (7, 2)]
    attempts = list(db.outbox_attempts.find({"error": {"$exists": True}}).sort("_id"))
    assert [one["error"] for one in attempts] == [f"KeyError: {n}" for n in (5, 6, 7)]
    assert all("in flaky" in one["response"] for one in attempts)
    assert db.outbox_events.find_one({"eventId": task_id})["status"] == "FAILED"
    assert [request.args for request in ran] == [["undo"]]
    assert (app.AsyncResult(task_id).state, taken(app)) == ("FAILURE", [])


@pytest.mark.parametrize("ignores", [False, True])
def test_a_retry_that_is_not_raised_still_runs(db, outbox, drain, app, ignores):
    tries = []

    @app.task(name="quiet", shared=False, bind=True)
    def quiet(self):
        tries.append(self.request.retries)
        if not self.request.retries:
            self.retry(countdown=3600, throw=False)
            if ignores:
                raise Ignore

    task_id = outbox.enqueue(quiet.s())
    drain()
    assert (tries, db.outbox_deliveries.find_one()["status"]) == ([0], "PENDING")
    assert (drain(retry_now=True).succeeded, tries) == ((task_id,), [0, 1])


def test_a_task_may_pass_its_id_on(outbox, drain, app, invoice, ran):
    @app.task(name="mover", shared=False, bind=True)
    def mover(self):
        if not self.request.retries:
            raise self.retry(queue="other", countdown=0)
        invoice.delay("plain")
        return self.replace(invoice.s(1) | group(invoice.s(), invoice.s()))

    task_id = outbox.enqueue(mover.s())
    assert drain().failed == ()
    assert app.AsyncResult(task_id).result == [1, 1]
    assert [message.payload[0] for message in taken(app)] == [["plain"]]


def test_a_transaction_commits_once_and_with_the_result(db, outbox, drain, admin, app, invoice):
    db.accounts.insert_one({"_id": 1, "cents": 0})
    calls = []

    @app.task(name="charge", shared=False, autoretry_for=(Exception,), max_retries=1)
    def charge():
        calls.append(1)
        with transaction(db.client) as session:
            if len(calls) == 1:  # Another writer gets in between.
                db.accounts.update_one({}, {"$inc": {"cents": 1}})
            db.accounts.update_one({}, {"$inc": {"cents": 100}}, session=session)
            outbox.publish("charged")
        if len(calls) == 2:
            raise KeyError
        return len(calls)

    task_id = outbox.enqueue(charge.s())
    drain(), drain(retry_now=True)
    app.AsyncResult(task_id).forget()
    delivery = db.outbox_deliveries.find_one({"eventId": task_id})["_id"]
    admin.deliveries.replay(delivery)
    drain()
    assert (len(calls), db.accounts.find_one()["cents"]) == (3, 101)
    assert db.outbox_events.count_documents({"routingKey": "charged"}) == 1
    assert app.AsyncResult(task_id).result == 3
    assert [one.number for one in admin.deliveries.attempts(delivery)] == [3, 2, 1]
    with pytest.raises(ConfigurationError, match="only in a task that came from"):
        charge()


def test_a_replacement_does_not_run_on_writes_that_were_rolled_back(
    db, outbox, drain, app, invoice, ran
):
    db.accounts.insert_one({"_id": 1, "cents": 0})

    @app.task(name="charge", shared=False, bind=True)
    def charge(self):
        with transaction(db.client) as session:
            db.accounts.update_one({}, {"$inc": {"cents": 100}}, session=session)
        return self.replace(invoice.s(1))

    task_id = outbox.enqueue(charge.s())
    assert drain().failed == ((task_id, "ConfigurationError"),)
    assert (db.accounts.find_one()["cents"], ran) == (0, [])


def test_a_task_that_rejects_its_message_runs_again(outbox, drain, app):
    calls = []

    @app.task(name="picky", shared=False)
    def picky():
        calls.append(1)
        raise Reject("not now", requeue=len(calls) == 1)

    outbox.enqueue(picky.s())
    drain(finish=True)
    assert len(calls) == 2


def test_each_member_waits_in_mongodb_for_its_own_time(db, outbox, drain, app, invoice, ran):
    later = datetime.now(UTC) + timedelta(hours=1)
    members = invoice.s(1).set(countdown=3600), invoice.s(2).set(countdown=0.2, expires=None)
    outbox.enqueue(group(members))
    outbox.enqueue(invoice.s(3).set(eta=later) | invoice.s())
    wait_for(lambda: drain().succeeded)
    assert [(request.args, bool(request.eta)) for request in ran] == [([2], True)]
    assert db.outbox_deliveries.count_documents({"status": "PENDING"}) == 2


def test_base_classes_and_signals_see_the_caller(outbox, drain, app, invoice, ran):
    caller = ["acme"]

    class Stamping(Task):
        def apply_async(self, *args, **options):
            return super().apply_async(*args, **options | {"headers": {"customer": caller[0]}})

    def stamp(headers, **_):
        headers["request_id"] = caller[0]

    @app.task(name="outer", shared=False, base=Stamping, bind=True)
    def outer(self):
        ran.append(self.request)
        outbox.enqueue(invoice.s(1))

    signals.before_task_publish.connect(stamp)
    task_id = outbox.enqueue(outer.s())
    signals.before_task_publish.disconnect(stamp)
    caller[0] = "nobody"
    drain()
    assert (ran[0].customer, ran[0].request_id, ran[1].parent_id) == ("acme", "acme", task_id)


def test_options_mean_what_they_mean_to_delay(db, outbox, drain, app, invoice, ran):
    @app.task(name="typed", shared=False, pydantic=True)
    def typed(order: Order):
        invoice(order.number)

    order = ObjectId()
    with pytest.raises(InvalidEvent, match="ObjectId is not JSON serializable"):
        outbox.enqueue(invoice.s(order))
    app.conf.accept_content = ["json", "pickle"]
    pickled = invoice.s(order).set(serializer="pickle", compression="zlib", ignore_result=True)
    topic = Queue("eu", Exchange("orders", "topic"), "order.#")
    routed = invoice.s(2).set(queue=topic, routing_key="order.eu", priority=3)
    outbox.enqueue(group(pickled, routed), ordering_key="k")
    outbox.enqueue(typed.s(Order(number=3)), ordering_key="k")
    assert drain().failed == ()
    assert [request.args[0] for request in ran] == [order, 2, 3]
    assert (ran[1].delivery_info["exchange"], ran[1].delivery_info["priority"]) == ("orders", 3)
    assert [task.options["queue"] for task in enqueued(db)] == ["celery", "eu", "celery"]


def test_two_tasks_may_share_an_event_id_and_an_ordering_key(mongo_url, drain, app, invoice, ran):
    @app.task(name="other", shared=False)
    def other(number):
        invoice(number)

    async def enqueue_all():
        async with AsyncMongoClient(mongo_url) as client:
            outbox = AsyncOutbox(client.get_default_database())
            for number in range(6):
                task = (invoice, other)[number % 2]
                await outbox.enqueue(task.s(number), event_id=number // 2, ordering_key="k")

    asyncio.run(enqueue_all())
    drain()
    assert [request.args[0] for request in ran] == list(range(6))


def test_a_task_id_of_the_callers_may_recur(outbox, drain, admin, invoice, ran):
    assert {outbox.enqueue(invoice.s(n).set(task_id="sync")) for n in (1, 2)} == {"sync"}
    drain()
    assert [request.id for request in ran] == ["sync", "sync"]
    assert len(admin.tasks.get("sync").steps) == 2


def test_an_outage_of_the_result_backend_fails_no_task(outbox, drain, app, invoice, monkeypatch):
    errors, store = [redis.ReadOnlyError()] * 2, RedisBackend._store_result

    def refuse_twice(*args, **kwargs):
        if errors:
            raise errors.pop()
        return store(*args, **kwargs)

    monkeypatch.setattr(RedisBackend, "_store_result", refuse_twice)
    task_id = outbox.enqueue(invoice.s(1))
    assert (drain().succeeded, errors, app.AsyncResult(task_id).result) == ((task_id,), [], 1)


def test_a_chord_counts_a_repeated_member_once(db, outbox, drain, admin, app, invoice, ran):
    numbers = iter(range(3))

    @app.task(name="draw", shared=False)
    def draw():
        return next(numbers)

    outbox.enqueue(chord([draw.s(), draw.s().set(countdown=3600)], invoice.s()))
    drain()
    admin.deliveries.replay(db.outbox_deliveries.find_one({"status": "DONE"})["_id"])
    drain()
    assert ran == []


def test_enqueue_needs_neither_the_broker_nor_the_result_backend(db, outbox):
    nowhere = f"redis://127.0.0.1:{free_port()}"
    with Celery(broker=nowhere, backend=nowhere, set_as_current=False) as app:
        outbox.enqueue(group(app.signature("a"), app.signature("b") | app.signature("c"), app=app))
    assert [task.name for task in enqueued(db)] == ["a", "b", "c"]


def test_a_tenants_tasks_are_erased_with_it(db, drain, admin, invoice, ran):
    Outbox(db, tenant="acme").enqueue(invoice.s(1).set(countdown=3600))
    drain()
    Outbox(db, tenant="acme").enqueue(invoice.s(2))
    assert admin.for_tenant("acme").tenants.erase("acme").events == 2
    drain(retry_now=True)
    assert (ran, db.outbox_events.count_documents({})) == ([], 0)


def test_an_untracked_task_and_one_of_release_0_2_go_to_the_broker(db, outbox, drain, app, invoice):
    signature = app.signature("theirs", [1], queue="far", headers={"by": "ada"})
    task_id = outbox.enqueue(signature, track=False)
    old = {"tenant": "outbox.tasks", "exchange": "outbox.tasks", "routingKey": "invoice"}
    old |= {"payload": json.dumps(invoice.s(2).set(task_id="old")), "eventId": "old"}
    db.outbox_events.insert_one(old | {"headers": {"celery-content-encoding": "utf-8"}})
    assert set(drain().succeeded) == {task_id, "old"}
    (theirs,), (ours,) = taken(app, "far"), taken(app)
    assert (theirs.headers["id"], theirs.headers["by"], theirs.payload[0]) == (task_id, "ada", [1])
    assert (ours.headers["id"], ours.payload[0]) == ("old", [2])


def test_a_shared_task_in_a_handler_reaches_the_app(outbox, drain, app):
    task = shared_task(name="shared by a handler")(nothing)
    handler("mail", keys="#")(lambda event: task.delay())
    outbox.publish("a")
    drain()
    assert [message.headers["task"] for message in taken(app)] == ["shared by a handler"]


def test_mistakes_are_named_before_anything_is_stored(db, mongo_url, outbox, app, invoice):
    for wrong, named in [
        (invoice, r"write my_task\.s"),
        (invoice.s(), "missing 1 required"),
        (group(invoice.s(1), invoice.s(1, 2, 3)), "positional arguments"),
        (chord([invoice.s(1), invoice.s()], invoice.s()), "missing 1 required"),
        (invoice.s(1).set(eta=5), "Celery refuses"),
        (invoice.s(1).set(queue=Broadcast("all")), "track=False"),
        (invoice.s("x" * 2**20), "OUTBOX_MAX_PAYLOAD"),
    ]:
        with pytest.raises(InvalidEvent, match=named):
            outbox.enqueue(wrong)
    for number, options in enumerate([{"rerun": 0}, {"max_concurrency": 0}, {"cap": 1}, True]):
        with pytest.raises(ConfigurationError, match="has outbox="):
            options_of(app.task(nothing, name=f"t{number}", shared=False, outbox=options))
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
