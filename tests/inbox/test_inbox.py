import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from pymongo import AsyncMongoClient, MongoClient
from pymongo.errors import DuplicateKeyError
from standardwebhooks import Webhook, WebhookAsymmetricSigner

from outbox import AsyncInbox, BadSignature, ConfigurationError, Inbox, InvalidInput
from outbox.security.signing import generate_secret
from tests.support.waiting import wait_for

KEY = generate_secret()
BODY = b'{"amount": 5}'


def signed(webhook_id="evt_1", sign=None, age=0):
    at = datetime.now(UTC) - timedelta(seconds=age)
    return {
        "Webhook-Id": webhook_id,
        "Webhook-Timestamp": str(int(at.timestamp())),
        "Webhook-Signature": (sign or Webhook(KEY).sign)(webhook_id, at, BODY),
    }


@pytest.fixture
def inbox(db):
    return Inbox(db, "shop", keys=KEY)


@pytest.fixture
def book(db):
    db.create_collection("ledger")
    return lambda message, session: db.ledger.insert_one(message.json(), session=session)


def test_each_id_of_each_sender_takes_effect_once(db, inbox, book):
    ids = ["evt_1", "evt_1", "$$NOW", "evt_1"]
    assert [inbox.receive(BODY, signed(id), book) for id in ids] == [True, False, True, False]
    assert Inbox(db, "other", keys=KEY).receive(BODY, signed(), book)
    assert db.ledger.count_documents({"amount": 5}) == 3


def test_duplicates_that_arrive_during_the_first_wait_for_it(db, inbox, book):
    runs, entered = [], threading.Event()

    def aborted():
        return db.command("serverStatus")["transactions"]["totalAborted"]

    def slowly(message, session):
        runs.append(book(message, session))
        before = aborted()
        entered.set()
        wait_for(lambda: aborted() >= before + 4)

    with ThreadPoolExecutor(5) as threads:
        first = threads.submit(inbox.receive, BODY, signed(), slowly)
        assert entered.wait(60)
        repeats = list(threads.map(lambda _: inbox.receive(BODY, signed(), slowly), range(4)))
    assert (first.result(), repeats) == (True, [False] * 4)
    assert len(runs) == db.ledger.count_documents({}) == 1


def test_a_failure_records_nothing_even_if_it_is_a_duplicate_key(db, inbox, book):
    def fail(message, session):
        db.ledger.insert_one({"_id": book(message, session).inserted_id}, session=session)

    with pytest.raises(DuplicateKeyError):
        inbox.receive(BODY, signed(), fail)
    assert db.ledger.count_documents({}) == 0
    assert inbox.receive(BODY, signed(), book)


def test_a_function_that_did_not_take_effect_is_not_recorded(inbox, book):
    async def never_awaited(message, session): ...

    with pytest.raises(ConfigurationError, match="AsyncInbox"):
        inbox.receive(BODY, signed(), never_awaited)
    with pytest.raises(ConfigurationError, match="ended"):
        inbox.receive(BODY, signed(), lambda message, session: session.abort_transaction())
    assert inbox.receive(BODY, signed(), book)


def test_a_request_that_is_not_proven_touches_nothing(db, inbox):
    for body, headers in [
        (BODY + b" ", signed()),
        (BODY, {}),
        (BODY, signed(age=600)),
        (BODY, signed(sign=Webhook(generate_secret()).sign)),
        (BODY, signed() | {"Webhook-Id": "evt_2"}),
        (BODY, signed() | {"Webhook-Timestamp": "nan"}),
        (BODY, signed() | {"Webhook-Signature": "v1,\udcff"}),
    ]:
        with pytest.raises(BadSignature):
            inbox.receive(body, headers, None)
    with pytest.raises(InvalidInput, match="raw bytes"):
        inbox.receive({"amount": 5}, signed(), None)
    assert db.list_collection_names() == []


def test_any_key_may_match_and_a_public_key_is_bound_to_its_endpoint(db, book):
    private = WebhookAsymmetricSigner(generate_secret("ed25519"))
    inbox = Inbox(db, "shop", keys=[generate_secret(), KEY, private.public_key()], endpoint_id="e1")
    assert inbox.receive(BODY, signed("a"), book)
    assert inbox.receive(BODY, signed("b", lambda *parts: private.sign("e1", *parts)), book)
    with pytest.raises(BadSignature):
        inbox.receive(BODY, signed("c", lambda *parts: private.sign("e2", *parts)), book)


def test_ids_expire_after_the_retention(db, book):
    Inbox(db, "shop", keys=KEY, retention="2d", collection="seen").receive(BODY, signed(), book)
    record = db.seen.find_one({"_id": {"inbox": "shop", "webhookId": "evt_1"}})
    assert record["expiresAt"] - record["receivedAt"] == timedelta(days=2)
    assert db.seen.index_information()["expiresAt_1"]["expireAfterSeconds"] == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"keys": []}, "whsec_"),
        ({"keys": generate_secret("ed25519")}, "whpk_"),
        ({"keys": "whpk_AAAA"}, "endpoint_id"),
        ({"keys": "whpk_AAAA", "endpoint_id": "e1"}, "32 bytes"),
        ({"keys": KEY, "retention": 5}, "10m"),
        ({"keys": KEY, "retention": "soon"}, "retention"),
    ],
)
def test_bad_options_are_refused(db, options, named):
    with pytest.raises(InvalidInput, match=named):
        Inbox(db, "shop", **options)


def test_a_standalone_server_is_named_as_the_cause(standalone_mongo_server):
    with MongoClient(standalone_mongo_server.url) as client:
        inbox = Inbox(client["inbox"], "shop", keys=KEY)
        with pytest.raises(ConfigurationError, match="replica set"):
            inbox.receive(BODY, signed(), None)


def test_the_async_inbox(db, mongo_url):
    db.create_collection("ledger")

    async def five_at_once():
        async with AsyncMongoClient(mongo_url) as client:
            database = client.get_default_database()
            inbox = AsyncInbox(database, "shop", keys=KEY)

            async def book(message, session):
                await database.ledger.insert_one(message.json(), session=session)

            return await asyncio.gather(*(inbox.receive(BODY, signed(), book) for _ in range(5)))

    assert sorted(asyncio.run(five_at_once())) == [False] * 4 + [True]
    assert db.ledger.count_documents({}) == 1
    with pytest.raises(ConfigurationError, match="AsyncMongoClient"):
        AsyncInbox(db, "shop", keys=KEY)
