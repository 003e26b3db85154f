import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from bson import Timestamp
from bson.raw_bson import DEFAULT_RAW_BSON_OPTIONS
from pymongo import AsyncMongoClient
from pymongo.errors import BulkWriteError, OperationFailure, WriteError

from outbox import AsyncOutbox, NewEvent, Outbox
from outbox.errors import FormatError
from outbox.publishing import MAX_BATCH
from tests.support.publishing import publish_and_spot_duplicates

# Each takes its own way to the server.
KINDS = [{}, {"event_id": "a"}, {"event_id": "a", "ordering_key": "o"}]


@pytest.mark.parametrize("kind", KINDS)
def test_an_aborted_transaction_leaves_nothing(outbox, stored, transaction, kind):
    outbox.publish("k", session=transaction, **kind)
    assert stored() == []
    transaction.abort_transaction()
    assert stored() == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_callback_that_runs_twice_stores_once(outbox, stored, mongo_client, kind):
    ids = []

    def callback(session):
        ids.append(outbox.publish("k", session=session, **kind))
        if len(ids) == 1:
            raise OperationFailure("try again", 112, {"errorLabels": ["TransientTransactionError"]})

    with mongo_client.start_session() as session:
        session.with_transaction(callback)
    assert [event.event_id for event in stored()] == [ids[1]]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_repeated_id_does_not_abort_the_transaction(outbox, db, stored, transaction, kind):
    db.orders.insert_one({}, session=transaction)
    for body in ("first", "second"):
        assert outbox.publish("k", body, session=transaction, **kind) == "a"
    outbox.publish_many([NewEvent("k", "third", **kind)] * 2, session=transaction)
    transaction.commit_transaction()
    assert [event.body for event in stored()] == [b"first"]
    assert db.orders.count_documents({}) == 1


@pytest.mark.parametrize("raw", [{}, {"tenant": None, "_id": 0}, {"tenant": ""}, {"_id": None}])
def test_a_duplicate_leaves_a_raw_event_untouched(outbox, events, transaction, raw):
    events.insert_one({"eventId": "a", "routingKey": "raw", "status": "DONE"} | raw)
    as_bytes = events.with_options(codec_options=DEFAULT_RAW_BSON_OPTIONS)
    before = as_bytes.find_one().raw
    for session in (None, transaction):
        for kind in KINDS[1:]:
            outbox.publish("k", "new", session=session, **kind)
    # This would wait for the transaction, had that written to the event.
    events.find_one_and_update({}, {"$set": {"n": 1}}, maxTimeMS=10_000)
    events.update_one({}, {"$unset": {"n": 1}})
    transaction.commit_transaction()
    assert [found.raw for found in as_bytes.find()] == [before]


def test_fifty_open_transactions_do_not_conflict(outbox, mongo_client, stored):
    sessions = [mongo_client.start_session() for _ in range(50)]
    for number, session in enumerate(sessions):
        session.start_transaction()
        outbox.publish("k", session=session, event_id=number, ordering_key="shared")
        outbox.publish("k", session=session)
    for session in reversed(sessions):
        session.commit_transaction()
        session.end_session()
    assert len(stored()) == 100


def test_racing_producers_store_each_id_once(outbox, stored):
    batch = [NewEvent("k", event_id=number) for number in range(200)]
    start = threading.Barrier(4)

    def publish(_):
        start.wait()
        return publish_and_spot_duplicates(outbox, batch)

    with ThreadPoolExecutor(4) as pool:
        by_event = zip(*pool.map(publish, range(4)), strict=True)
    assert [duplicates.count(False) for duplicates in by_event] == [1] * 200
    ids = [str(number) for number in range(200)]
    assert [event.event_id for event in stored()] == ids


def test_a_batch_starts_a_new_command_after_what_a_racing_producer_stored(outbox, events, watched):
    db, sent = watched
    later = Timestamp(2**31, 1)  # as if it were stored after the command began
    events.insert_one({"eventId": "b", "tenant": "default", "routingKey": "theirs", "seq": later})
    duplicates = publish_and_spot_duplicates(
        Outbox(db), [NewEvent("k", event_id=name) for name in "abc"]
    )
    assert duplicates == [False, True, False]
    assert [len(command["updates"]) for command in sent if "updates" in command] == [3, 1]
    a, b, c = events.find(sort=[("eventId", 1)])
    assert (b["routingKey"], b["seq"]) == ("theirs", later)
    assert a["seq"] < c["seq"]


def test_a_refused_write_is_raised(outbox, events, transaction):
    events.create_index("routingKey", unique=True)
    outbox.publish("k")
    with pytest.raises(BulkWriteError):
        outbox.publish("k", event_id="a")
    with pytest.raises(WriteError, match="routingKey"):
        outbox.publish("k", event_id="a", session=transaction)


def test_a_bound_session_counts_as_given(outbox, stored, transaction):
    with transaction.bind(end_session=False):
        outbox.publish("k")
        outbox.publish_many([NewEvent("k", event_id="a"), NewEvent("k")])
    assert stored() == []
    transaction.commit_transaction()
    assert len(stored()) == 3


@pytest.mark.parametrize("in_transaction", [True, False])
def test_one_round_trip_and_majority_writes(watched, in_transaction):
    db, sent = watched
    outbox = Outbox(db)
    assert sent == []
    outbox.publish("the first call also checks the database")
    with (
        db.client.start_session() as session,
        session.start_transaction() if in_transaction else nullcontext(),
    ):
        sent.clear()
        for kind in KINDS:
            outbox.publish("k", session=session, **kind)
            outbox.publish_many([NewEvent("k", **kind)] * MAX_BATCH, session=session)
        expected = None if in_transaction else {"w": "majority"}
        assert [command.get("writeConcern") for command in sent] == [expected] * 6


def test_the_async_twin(mongo_url, db, stored):
    async def main():
        async with AsyncMongoClient(mongo_url) as client, client.start_session() as session:
            outbox = AsyncOutbox(client.get_default_database(), tenant="acme")
            await outbox.publish("k", {"n": 1}, event_id="a")
            async with await session.start_transaction():
                await outbox.publish("k", "a duplicate", event_id="a", session=session)
                ids = await outbox.publish_many([NewEvent("k", "2")], session=session)
            await session.start_transaction()
            await outbox.publish("k", "aborted", session=session)
            await session.abort_transaction()
            db.outbox_meta.insert_one({"_id": "format", "version": 99})
            with pytest.raises(FormatError):
                await AsyncOutbox(client.get_default_database()).publish("k")
            db.command("collMod", "outbox_events", validator={"routingKey": "k"})
            with pytest.raises(BulkWriteError):
                await outbox.publish("refused")
            return ids

    [second] = asyncio.run(main())
    assert [(event.tenant, event.event_id, event.body) for event in stored()] == [
        ("acme", "a", b'{"n":1}'),
        ("acme", second, b"2"),
    ]
