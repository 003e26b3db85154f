"""Making an Outbox, and its first call on a database that no worker has seen."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymongo import MongoClient

from outbox import AsyncOutbox, ConfigurationError, InvalidInput, Outbox
from outbox.errors import FormatError, TooLarge
from outbox.local.ports import free_port
from outbox.model.format import EVENT_ID_INDEX, FORMAT_VERSION
from tests.support.waiting import wait_for


def test_a_producer_loads_little_and_connects_nowhere():
    program = f"""
import sys, threading, pymongo
sys.addaudithook(lambda name, _: name == "socket.connect" and print("connected"))
from outbox import AsyncOutbox, Event, NewEvent, Outbox
Outbox(pymongo.MongoClient("127.0.0.1", {free_port()}, connect=False).shop)
AsyncOutbox(pymongo.AsyncMongoClient("127.0.0.1", {free_port()}).shop)
heavy = "celery kombu redis aiohttp fastapi starlette uvicorn tornado opentelemetry tasks"
print([name for name in heavy.split() if name in sys.modules], threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] 1\n"


def test_the_wrong_kind_of_database_is_refused(offline_db):
    for make, given in ((AsyncOutbox, offline_db), (Outbox, offline_db.client), (Outbox, "shop")):
        with pytest.raises(ConfigurationError, match="give a database"):
            make(given)


def test_bad_options_are_refused(offline_db):
    with pytest.raises(ConfigurationError, match="MAX_PAYLOAD"):
        Outbox(offline_db, max_payload=0)
    with pytest.raises(ConfigurationError, match="COLLECTION_PREFIX"):
        Outbox(offline_db, collection_prefix="$")
    with pytest.raises(InvalidInput, match="tenant"):
        Outbox(offline_db, tenant="")


def test_defaults_come_from_the_settings_of_the_workers(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("OUTBOX_COLLECTION_PREFIX=box_\nOUTBOX_CA_FILE=elsewhere.pem")
    monkeypatch.setenv("OUTBOX_MAX_PAYLOAD", "3")
    monkeypatch.setenv("OUTBOX_BROKER_URL", "no concern of a producer")
    Outbox(db).publish("k", "123")
    with pytest.raises(TooLarge, match="limit of 3"):
        Outbox(db).publish("k", "1234")
    Outbox(db, collection_prefix="own_", max_payload=4).publish("k", "1234")
    assert sorted(db.list_collection_names()) == ["box_events", "own_events"]


def test_the_first_publish_creates_the_index_with_the_collection(db, caplog):
    Outbox(db).publish("k")
    assert db.outbox_events.index_information()["event_id"]["unique"]
    Outbox(db).publish("k")
    assert "outbox init" not in caplog.text


def test_a_first_publish_in_a_transaction_commits_and_warns(db, transaction, stored, caplog):
    outbox = Outbox(db)
    db.orders.insert_one({}, session=transaction)
    for _ in range(2):
        outbox.publish("k", event_id="a", session=transaction)
    transaction.commit_transaction()
    assert len(stored()) == 1
    assert caplog.text.count("outbox init") == 1


def test_no_index_build_waits_for_the_callers_transaction(db, transaction, stored):
    db.create_collection("outbox_events")
    db.outbox_events.insert_one({"routingKey": "raw"}, session=transaction)
    Outbox(db).publish("k", session=transaction)
    Outbox(db).publish("k")
    transaction.commit_transaction()
    assert len(stored()) == 3


def test_the_check_passes_a_workers_waiting_index_build(db, transaction, stored):
    db.create_collection("outbox_events")
    db.outbox_events.insert_one({"routingKey": "raw"}, session=transaction)
    waiting = {"command.createIndexes": "outbox_events", "command.$db": db.name}
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(db.outbox_events.create_indexes, [EVENT_ID_INDEX])
        wait_for(lambda: db.client.admin.command({"currentOp": 1} | waiting)["inprog"])
        Outbox(db).publish("k", event_id="a", session=transaction)
        transaction.commit_transaction()
        build.result()
    assert len(stored()) == 2


def test_a_newer_format_is_refused_and_the_transaction_lives(outbox, db, transaction, stored):
    db.outbox_meta.insert_one({"_id": "format", "version": FORMAT_VERSION + 1})
    db.orders.insert_one({}, session=transaction)
    for _ in range(2):
        with pytest.raises(FormatError, match="upgrade"):
            outbox.publish("k", session=transaction)
    transaction.commit_transaction()
    assert (stored(), db.orders.count_documents({})) == ([], 1)


def test_a_producer_needs_no_right_to_read_the_format(mongo_url, events, stored):
    with MongoClient(mongo_url, appname=events.database.name) as client:
        refusal = {
            "failCommands": ["find", "listIndexes"],
            "errorCode": 13,
            "appName": events.database.name,
        }
        client.admin.command("configureFailPoint", "failCommand", mode={"times": 2}, data=refusal)
        Outbox(client.get_default_database()).publish("k")
    assert len(stored()) == 1
