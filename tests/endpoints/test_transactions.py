"""Who pays when MongoDB ends the transaction of a handler or of a task."""

import asyncio
import threading
from contextlib import suppress

import pytest
from celery import Celery
from celery.exceptions import Ignore
from pymongo import AsyncMongoClient
from pymongo.errors import DuplicateKeyError, PyMongoError

from outbox import handler
from outbox.celery import install, transaction
from outbox.endpoints import transactions
from outbox.endpoints.handler import runner
from outbox.store.deliveries.states import DeliveryStates
from outbox.testing import drain_async
from tests.support.celery_state import celery_state  # noqa: F401
from tests.support.dispatching import attempts, delivery

LIFETIME_EXCEEDED = {"errorCode": 290, "errorLabels": []}
DROPPED = {"closeConnection": True}


@pytest.fixture
def app(celery_state, redis_url):  # noqa: F811
    with Celery("shop", broker=redis_url) as app:
        install(app)
        yield app


@pytest.fixture
def fail(mongo_server):
    """Makes the server fail a command so many times."""

    def configure(command, times=1, **data):
        data["failCommands"] = [command]
        mongo_server.command("configureFailPoint", "failCommand", mode={"times": times}, data=data)

    yield configure
    mongo_server.command("configureFailPoint", "failCommand", mode="off")


@pytest.fixture(params=["plain handler", "async handler", "task"])
def submit(request, db, outbox, app):
    """Submits work that calls `before`, and inserts an entry in its transaction."""

    def run(before):
        def plain(event, session):
            before()
            return session.client[db.name].entries.insert_many([{}], session=session)

        async def awaiting(event, session):
            await plain(event, session)

        def task():
            with transaction(db.client) as session:
                plain(None, session)

        if request.param == "task":
            return outbox.enqueue(app.task(task, name="book", shared=False).s())
        function = plain if request.param == "plain handler" else awaiting
        handler("book", keys="pay", transactional=True)(function)
        return outbox.publish("pay")

    return run


def test_no_outage_costs_an_attempt(db, submit, drain, fail, caplog, monkeypatch):
    monkeypatch.setattr(transactions, "_RETRY_SECONDS", (0, 0))
    insert = {"command": "insert", "namespace": f"{db.name}.entries"}
    commit = {"command": "commitTransaction"}
    outages = [insert | {"errorCode": code, "errorLabels": []} for code in (290, 11601, 50, 133)]
    outages.append(insert | DROPPED)
    conflict = insert | {"errorCode": 112}
    faults = [fault for outage in outages for fault in (outage, conflict)]
    faults.append(commit | DROPPED | {"times": 2})  # The driver itself repeats a commit once.

    id_ = submit(lambda: faults and fail(**faults.pop(0)))
    assert drain(max_attempts=1).succeeded == (id_,)
    assert (faults, db.entries.count_documents({}), delivery(db, id_)["attempts"]) == ([], 1, 1)
    assert "Traceback" not in caplog.text


def test_code_that_always_outlasts_the_lifetime_fails(db, submit, drain, fail, monkeypatch):
    monkeypatch.setattr(transactions, "_TRY_FOR_SECONDS", 0)  # Such tries take a minute each.
    id_ = submit(lambda: fail("insert", namespace=f"{db.name}.entries", **LIFETIME_EXCEEDED))
    drain(max_attempts=1)
    assert delivery(db, id_)["status"] == "FAILED"
    assert "transactionLifetimeLimitSeconds" in delivery(db, id_)["lastError"]


def test_an_outage_that_lasts_gives_the_delivery_back(db, submit, drain, fail, monkeypatch):
    monkeypatch.setattr(transactions, "_TRY_FOR_SECONDS", 0)
    id_ = submit(lambda: fail("insert", namespace=f"{db.name}.entries", errorCode=133))
    drain(max_attempts=1)
    assert (delivery(db, id_)["status"], delivery(db, id_)["ownFaults"]) == ("PENDING", 1)


def test_a_failed_write_of_our_own_is_not_the_handlers(db, outbox, drain, fail):
    @handler("book", keys="#", transactional=True)
    def book(event, session):
        with suppress(DuplicateKeyError):
            session.client[db.name].entries.insert_one({"_id": 1})
        # The abort is followed by a write that extends the claim.
        fail("update", namespace=f"{db.name}.outbox_deliveries", errorCode=50)
        session.client[db.name].entries.find_one()

    db.entries.insert_one({"_id": 1})
    outbox.publish("pay")
    drain(max_attempts=1)
    assert [attempt["outcome"] for attempt in attempts(db)] == ["unavailable"]


def test_an_error_that_an_odm_has_wrapped_is_seen_through(db, outbox, drain, fail):
    @handler("book", keys="#", transactional=True)
    def book(event, session):
        try:
            session.client[db.name].entries.insert_one({})
        except PyMongoError:
            raise RuntimeError("could not save the document")  # noqa: B904  as MongoEngine does

    fail("insert", namespace=f"{db.name}.entries", **LIFETIME_EXCEEDED)
    id_ = outbox.publish("pay")
    assert drain(max_attempts=1).succeeded == (id_,)


@pytest.mark.parametrize(("allowed", "outcome"), [(0, "unavailable"), (60, "failed")])
def test_a_timeout_counts_only_if_mongodb_answers_in_time(
    db, outbox, drain, monkeypatch, allowed, outcome
):
    monkeypatch.setattr(runner, "_ANSWER_SECONDS", allowed)

    @handler("book", keys="#", transactional=True, timeout=0.1)
    async def book(event, session):
        await asyncio.Event().wait()

    outbox.publish("pay")
    drain()
    assert [attempt["outcome"] for attempt in attempts(db)] == [outcome]


def test_a_task_that_raises_ignore_commits_once(db, outbox, admin, drain, app):
    @app.task(name="book", shared=False)
    def book():
        with transaction(db.client) as session:
            db.entries.insert_one({}, session=session)
        raise Ignore

    outbox.enqueue(book.si() | book.si())
    (id_,) = drain().succeeded
    admin.deliveries.replay(delivery(db, id_)["_id"])
    assert drain().succeeded == (id_,)
    assert (db.entries.count_documents({}), db.outbox_events.count_documents({})) == (1, 1)


def test_an_async_handler_extends_its_claim_off_the_loop(db, outbox, drain, fail, monkeypatch):
    """On the loop, a call to a MongoDB that is away would make other handlers time out."""
    threads, extend = {}, DeliveryStates.extend_if_running

    def note_thread(*arguments):
        threads["extension"] = threading.current_thread()
        return extend(*arguments)

    @handler("book", keys="#", transactional=True)
    async def book(event, session):
        threads["handler"] = threading.current_thread()
        await session.client[db.name].entries.insert_one({})

    monkeypatch.setattr(DeliveryStates, "extend_if_running", note_thread)
    fail("insert", namespace=f"{db.name}.entries", **LIFETIME_EXCEEDED)
    id_ = outbox.publish("pay")

    assert drain().succeeded == (id_,)
    assert threads["extension"] is not threads["handler"]


def test_a_handler_on_its_own_client_learns_of_a_lost_claim_off_the_loop(
    db, mongo_url, outbox, monkeypatch
):
    threads, extend = {}, DeliveryStates.extend_if_running

    def note_thread(*arguments):
        threads["extension"] = threading.current_thread()
        return extend(*arguments)

    async def book(event, session):
        threads["handler"] = threading.current_thread()
        db.outbox_deliveries.update_one({}, {"$set": {"run": "another worker's"}})
        await session.client[db.name].entries.insert_one({})

    async def drain_on_own_client():
        async with AsyncMongoClient(mongo_url) as client:
            handler("book", keys="#", transactional=True, client=lambda: client)(book)
            return await drain_async(client[db.name])

    monkeypatch.setattr(DeliveryStates, "extend_if_running", note_thread)
    outbox.publish("pay")

    assert not asyncio.run(drain_on_own_client()).succeeded
    assert threads["extension"] is not threads["handler"]
    assert db.entries.count_documents({}) == 0
