"""Handlers on the application's own client, and errors that come from other clusters."""

import asyncio
from datetime import UTC, datetime

import beanie
import mongoengine
import pytest
from pymongo import AsyncMongoClient, MongoClient

from outbox import AsyncOutbox, InvalidInput, handler
from outbox.testing import assert_published, drain_async
from tests.support.dispatching import delivery, event
from tests.support.wire import raw_server


class Line(mongoengine.EmbeddedDocument):
    cents = mongoengine.IntField(db_field="c")


class Account(mongoengine.Document):
    name = mongoengine.StringField(unique=True)
    cents = mongoengine.IntField(default=0)
    opened = mongoengine.DateTimeField()
    lines = mongoengine.EmbeddedDocumentListField(Line)
    parent = mongoengine.ReferenceField("self")


class Customer(beanie.Document):
    cents: int = 0


class Order(beanie.Document):
    customer: beanie.Link[Customer]
    cents: int


def test_mongoengine_documents_are_payloads_and_their_writes_commit_once(
    db, mongo_url, outbox, drain, request
):
    client = mongoengine.connect(host=mongo_url, uuidRepresentation="standard")
    request.addfinalizer(mongoengine.disconnect)
    bank = Account(name="bank").save()
    opened = datetime(2026, 1, 2, tzinfo=UTC)
    ada = Account(name="ada", opened=opened, lines=[Line(cents=5)], parent=bank).save()
    outbox.publish("a", ada)
    stored = {"_id": str(ada.id), "name": "ada", "cents": 0, "opened": "2026-01-02T00:00:00.000Z"}
    assert_published(db, "a", payload=stored | {"lines": [{"c": 5}], "parent": str(bank.id)})

    @handler("ledger", keys="#", transactional=True, client=lambda: client)
    def book(event, session):
        Account.objects(id=event.json()["_id"]).update(inc__cents=5)
        if event.attempt == 1:
            raise RuntimeError

    drain(finish=True)
    assert (ada.reload().cents, db.outbox_deliveries.find_one()["attempts"]) == (5, 2)


def test_beanie_documents_are_payloads_and_their_writes_commit_once(mongo_url):
    async def scenario():
        async with AsyncMongoClient(mongo_url) as client:
            db = client.get_default_database()
            await beanie.init_beanie(db, document_models=[Customer, Order])

            @handler("ledger", keys="#", transactional=True, client=lambda: client)
            async def book(event, session):
                await Customer.find_all().inc({"cents": event.json()["cents"]})
                if event.attempt == 1:
                    raise RuntimeError

            customer = await Customer().insert()
            order = await Order.get((await Order(customer=customer, cents=5).insert()).id)
            event_id = await AsyncOutbox(db).publish("a", order)
            link = {"id": str(customer.id), "collection": "Customer"}
            assert_published(db, "a", payload={"id": str(order.id), "customer": link, "cents": 5})
            assert len((await drain_async(db, retry_initial="1h")).failed) == 1
            assert (await drain_async(db, retry_now=True)).succeeded == (event_id,)
            assert (await Customer.get(customer.id)).cents == 5

    asyncio.run(scenario())


def test_a_client_that_cannot_work_is_named(db, mongo_url, outbox, drain):
    with pytest.raises(InvalidInput, match="client=lambda"):
        handler("ledger", keys="#", client=db.client)
    handler("ledger", keys="#", client=lambda: AsyncMongoClient(mongo_url))(lambda event: None)
    outbox.publish("a", event_id="e")
    drain(max_attempts=1)
    assert "a plain handler needs PyMongo's MongoClient" in event(db, "e")["lastError"]


@pytest.mark.compat
def test_a_client_of_another_cluster_fails_with_the_reason(db, outbox, drain, tmp_path):
    from outbox.local.servers import Mongod

    with Mongod(tmp_path) as other, MongoClient(other.url) as client:

        @handler("ledger", keys="#", transactional=True, client=lambda: client)
        def book(event, session):
            client.shop.accounts.insert_one({})

        outbox.publish("a", event_id="e")
        drain(max_attempts=1)
        assert "reaches another cluster" in event(db, "e")["lastError"]
        assert client.shop.accounts.count_documents({}) == 0


@pytest.mark.parametrize("in_a_transaction", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_outage_of_another_cluster_is_the_handlers_failure(
    db, outbox, drain, is_async, in_a_transaction
):
    with raw_server(lambda connection, head: None) as silent:
        other = MongoClient("127.0.0.1", silent.port, serverSelectionTimeoutMS=1, connect=False)

        def plain(event, session):
            with other.start_session() as theirs:
                if in_a_transaction:
                    theirs.start_transaction()
                other.crm.customers.find_one(session=theirs)

        async def awaiting(event, session):
            plain(event, session)

        handler("crm", keys="#", transactional=True)(awaiting if is_async else plain)
        outbox.publish("a", event_id="e")
        drain(finish=True, max_attempts=2)
        other.close()
    assert (delivery(db, "e")["failures"], db.outbox_attempts.count_documents({})) == (2, 2)
    assert event(db, "e")["status"] == "FAILED"
    assert "ServerSelectionTimeoutError" in event(db, "e")["lastError"]
