import itertools
import random
import subprocess
import sys
import uuid

import pytest
from bson import ObjectId, Timestamp
from pymongo import MongoClient

from outbox import NewEvent, Outbox
from outbox.model.ids import RisingIds
from outbox.publishing import documents
from tests.support.publishing import publish_and_spot_duplicates


@pytest.fixture(params=["mongo_server", "standalone_mongo_server"])
def two_databases(request):
    """One fresh database through two clients, on a replica set and on a standalone server."""
    url, name = request.getfixturevalue(request.param).url, uuid.uuid4().hex
    with MongoClient(url) as one, MongoClient(url) as other:
        yield one[name], other[name]
        one.drop_database(name)


@pytest.fixture
def falling_ids(monkeypatch):
    """As among producers whose clocks disagree: only `seq` can give the order."""
    numbers = itertools.count(2**90, -1)
    monkeypatch.setattr(documents, "next_id", lambda: ObjectId(next(numbers).to_bytes(12)))


def numbers(events):
    return [event.json() for event in events]


def mixed(count):
    rng = random.Random(1)
    return [
        NewEvent("k", n, event_id=rng.choice([None, n]), ordering_key=rng.choice([None, "o"]))
        for n in range(count)
    ]


@pytest.mark.usefixtures("falling_ids")
def test_seq_orders_producers_and_raw_inserts(two_databases, stored):
    rng = random.Random(1)
    producers = [Outbox(db) for db in two_databases]
    events = two_databases[0].outbox_events
    for n in range(40):
        if n % 5 == 4:
            events.insert_one({"routingKey": "k", "payload": n, "seq": Timestamp(0, 0)})
        else:
            rng.choice(producers).publish("k", n, event_id=rng.choice([None, n]), ordering_key="o")
    assert numbers(stored(events)) == list(range(40))


@pytest.mark.usefixtures("falling_ids")
def test_a_transaction_that_began_earlier_sorts_by_its_call(outbox, watched, stored, transaction):
    outbox.publish("k", 0, session=transaction)
    Outbox(watched[0]).publish("k", 1, ordering_key="o")
    outbox.publish("k", 2, event_id="a", ordering_key="o", session=transaction)
    transaction.commit_transaction()
    assert numbers(stored()) == [0, 1, 2]


def test_calls_in_one_transaction_keep_their_order(outbox, stored, transaction):
    events = mixed(60)
    for event in events[:40]:
        keys = {"event_id": event.event_id, "ordering_key": event.ordering_key}
        outbox.publish("k", event.payload, session=transaction, **keys)
    outbox.publish_many(events[40:], session=transaction)
    transaction.commit_transaction()
    assert numbers(stored()) == list(range(60))


def test_a_batch_keeps_its_order_and_dedupes(two_databases, stored):
    db = two_databases[0]
    outbox = Outbox(db)
    ids = outbox.publish_many(mixed(100))
    assert [event.event_id for event in stored(db.outbox_events)] == ids
    db.outbox_events.insert_one({"eventId": "raw", "routingKey": "k"})
    again = [NewEvent("k", event_id=name) for name in (ids[0], "raw", "new", "new")]
    duplicates = publish_and_spot_duplicates(outbox, again)
    assert duplicates == [True, True, False, True]
    assert db.outbox_events.count_documents({}) == 102


def test_ids_rise_when_the_clock_steps_back_and_the_counter_is_full():
    ids = RisingIds(clock=iter([100, 100, 50, 50, 101]).__next__)
    taken = [ids.take(), ids.take(), ids.take()]
    ids._last |= 0xFFFFFF
    taken += [ids.take(), ids.take()]
    assert taken == sorted(set(taken))
    assert taken[-1].generation_time.timestamp() == 101


def test_an_id_does_not_tell_how_many_were_taken_before_it():
    ids = RisingIds(clock=iter([100.1, 100.2, 100.5, 101.5]).__next__)
    *_, after_many, after_none = (ids.take() for _ in range(4))
    assert after_many.binary[4:] == after_none.binary[4:]


def test_a_forked_child_takes_other_ids():
    program = (
        "import os; from outbox.model.ids import next_id; next_id(); child = os.fork(); "
        "os.write(1, f'{next_id()} '.encode()); child and os.wait()"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert len({text[8:18] for text in output.split()}) == 2
