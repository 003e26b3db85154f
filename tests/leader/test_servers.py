"""What each server adds to the contract: its stored form, its cost and its failures."""

import json
import shutil
import socket
from datetime import UTC, datetime

import pymongo
import pytest
import redis
from bson import Int64
from pymongo import MongoClient, monitoring

from chaos.replica_set import ReplicaSet
from outbox.leader import (
    BackendError,
    Elected,
    Election,
    FirstRegistered,
    MongoLeases,
    RedisLeases,
    Skipped,
    current_lease,
)
from tests.support.waiting import wait_for

SLOT = {"owner", "node", "fencingNumber", "acquiredAt", "renewedAt", "expiresAt", "released"}
CANDIDATE = {"node", "registeredAt", "expiresAt", "idleSince", "successes", "failures"}


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        pass

    failed = succeeded


def fencing_number():
    return current_lease().fencing_number


def test_mongo_skips_with_one_read_and_writes_to_a_majority(mongo_url):
    commands = Commands()
    with MongoClient(mongo_url, w=1, event_listeners=[commands], connect=False) as client:
        election = Election(MongoLeases(client.get_default_database(), timeout=60), "job")
        assert not client.nodes
        with election.hold():
            before = len(commands.sent)
            assert election.run(pytest.fail) == Skipped()
            assert [next(iter(command)) for command in commands.sent[before:]] == ["find"]
        writes = [command for command in commands.sent if "find" not in command]
        assert [command["writeConcern"]["w"] for command in writes] == ["majority"] * 3
        assert all("maxTimeMS" in command for command in commands.sent)


def test_mongo_stays_out_of_the_callers_transaction_and_deadline(mongo_client, db):
    backend = MongoLeases(db, timeout=60)
    with mongo_client.start_session() as session, session.bind(end_session=False):
        session.start_transaction()
        with pymongo.timeout(1e-6):
            assert Election(backend, "job").run(fencing_number) == Elected(1)
        session.abort_transaction()
    assert Election(backend, "job").run(fencing_number) == Elected(2)


def test_mongo_gives_up_on_a_locked_document(mongo_client, db):
    Election(MongoLeases(db, timeout=60), "job").run(int)
    with mongo_client.start_session() as session, session.start_transaction():
        db.outbox_leases.update_one({"_id": "job"}, {"$set": {"locked": 1}}, session=session)
        result = Election(MongoLeases(db, timeout=0.2), "job").run(pytest.fail)
    assert result.error.__cause__.timeout


def test_mongo_opens_and_keeps_its_stored_form(db):
    then = datetime(2020, 1, 1, tzinfo=UTC)
    times = {"acquiredAt": then, "renewedAt": then, "expiresAt": then}
    slot = {"owner": "o", "node": "n", "fencingNumber": Int64(2**40), "released": False, **times}
    db.outbox_leases.insert_one({"_id": "job", "fencingNumber": Int64(2**40), "slots": {"0": slot}})
    election = Election(MongoLeases(db, timeout=60), "job", policy=FirstRegistered())
    assert election.run(fencing_number) == Elected(2**40 + 1)
    stored = db.outbox_leases.find_one()
    assert set(stored) == {"_id", "fencingNumber", "slots", "candidates"}
    assert (set(stored["slots"]["0"]), set(stored["candidates"][0])) == (SLOT, CANDIDATE)
    assert list(db.outbox_leases.index_information()) == ["_id_"]


def test_mongo_keeps_the_lease_and_the_fencing_number_when_the_primary_dies(tmp_path):
    with ReplicaSet(tmp_path / "set") as servers, MongoClient(servers.url) as client:
        election = Election(MongoLeases(client.shop, timeout=60), "job", lease_time=600)
        with election.hold() as lease:
            wait_for(servers.primary).kill()
            lease.extend()
            assert election.run(pytest.fail) == Skipped()
        assert election.run(fencing_number) == Elected(lease.fencing_number + 1)
    shutil.rmtree(tmp_path / "set")


@pytest.mark.parametrize("decode", [False, True])
def test_redis_opens_and_keeps_its_stored_form(redis_url, decode):
    times = {"acquiredAt": 1, "renewedAt": 1, "expiresAt": 2}
    slot = json.dumps({"owner": "o", "node": "n", "fencingNumber": 41, "released": False, **times})
    with redis.Redis.from_url(redis_url, decode_responses=decode, socket_timeout=60) as client:
        client.hset("outbox:lease:job", mapping={"fencingNumber": 41, "slot:0": slot})
        backend = RedisLeases(client)
        [holder] = Election(backend, "job", policy=FirstRegistered()).run(backend.snapshot).value
        assert holder.fencing_number == 42
        slot, candidates = map(json.loads, client.hmget("outbox:lease:job", "slot:0", "candidates"))
        assert (set(slot), set(candidates[0])) == (SLOT, CANDIDATE)
        assert client.ttl("outbox:lease:job") == -1


@pytest.mark.parametrize("backend", ["mongo", "redis"], indirect=True)
def test_a_renewal_races_only_with_writers_of_its_own_slot(backend, name):
    def take(owner):
        return backend.acquire(name, slots=2, owner=owner, node=owner, lease_time=600).holder

    ours = take("a")
    paused = backend._read(name)
    assert paused.renew(ours, 1200)
    take("b")
    backend.register(name, node="c", candidate_time=600)
    assert backend._write_if_unchanged(paused)

    paused = backend._read(name)
    assert paused.renew(ours, 1800)
    backend.release(ours, min_hold=0)
    assert not backend._write_if_unchanged(paused)
    assert (take("d").fencing_number, len(backend.candidates(name))) == (3, 1)


def test_a_redis_wipe_loses_the_lease_and_the_fencing_number(redis_url):
    election = Election(RedisLeases(redis_url, timeout=60), "job")

    def wipe():
        with redis.Redis.from_url(redis_url) as client:
            client.flushdb()
        return fencing_number(), election.run_if_leader(fencing_number)

    result = election.run(wipe)
    assert (result.value, result.lost) == ((1, 1), True)


@pytest.mark.parametrize("kind", ["mongodb", "redis"])
def test_a_server_that_never_answers_is_a_failure(kind):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{kind}://127.0.0.1:{silent.getsockname()[1]}"
        if kind == "redis":
            result = Election(RedisLeases(url, timeout=0.1), "job").run(pytest.fail)
        else:
            with MongoClient(url, serverSelectionTimeoutMS=600_000, connectTimeoutMS=200) as client:
                result = Election(MongoLeases(client.shop, timeout=0.1), "job").run(pytest.fail)
    assert type(result.error) is BackendError
