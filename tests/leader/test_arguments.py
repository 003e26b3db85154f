import pytest
from pymongo import AsyncMongoClient

from outbox.errors import InvalidInput
from outbox.leader import Election, MemoryLeases, MongoLeases, RedisLeases, Scored


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *[("name", bad) for bad in ("", " \t", None, 7, "a\nb", "a\0", " a", "\ud800", "x" * 513)],
        *[("lease_time", bad) for bad in (0, -1, "0s", 1e-9, float("nan"), True, "soon", None)],
        *[("slots", bad) for bad in (0, 257, 1.0, True)],
        ("wait_time", -1),
        ("min_hold", -1),
        ("retry_interval", 0),
        ("candidate_time", 0),
        ("node", ""),
        ("environment", ""),
        ("tenant", "a:b"),
        ("policy", Scored),
        ("backend", MemoryLeases),
        ("backend", "redis"),
    ],
    ids=ascii,
)
def test_a_bad_argument_is_named(argument, value):
    with pytest.raises(InvalidInput, match=argument):
        Election(**{"backend": MemoryLeases(), "name": "job", argument: value})


@pytest.mark.parametrize(
    ("prefix", "wanted"),
    [
        ({}, "job"),
        ({"environment": "prod"}, "prod:job"),
        ({"tenant": "prod"}, "default:prod:job"),
        ({"environment": "prod", "tenant": "acme"}, "prod:acme:job"),
    ],
)
def test_prefixes(prefix, wanted):
    assert Election(MemoryLeases(), "job", **prefix).name == wanted


def test_a_backend_says_what_it_needs(mongo_server):
    with pytest.raises(InvalidInput, match="blocking"):
        MongoLeases(AsyncMongoClient(mongo_server.url, connect=False)["shop"])
    with pytest.raises(InvalidInput, match="redis://") as refusal:
        RedisLeases("amqp://user:secret@127.0.0.1")
    assert "secret" not in str(refusal.value)


def test_an_extension_must_be_positive():
    with Election(MemoryLeases(), "job").hold() as lease, pytest.raises(InvalidInput):
        lease.extend(0)


def test_importing_loads_nothing_heavy(spawn):
    heavy = "celery kombu redis pydantic fastapi uvicorn aiohttp prometheus_client pytest"
    heavy += " sqlalchemy etcd3gw kubernetes"
    program = (
        "import sys, threading, outbox.leader.contract\n"
        f"print([m for m in {heavy.split()} if m in sys.modules], threading.active_count())"
    )
    process = spawn("-c", program)
    process.wait()
    assert process.output.read_text() == "[] 1\n"


FORKING = """
import os, sys
from outbox.leader import *

class Loud(MemoryLeases):
    def release(self, holder, *, min_hold):
        print("released by the", "parent" if os.getpid() == parent else "child")
        return True

def action():
    if os.fork() == 0:
        print(election_totals(), flush=True)
        sys.exit()
    os.wait()

parent = os.getpid()
Election(Loud(), "job", renew=False).run(action)
"""


def test_a_forked_child_neither_releases_nor_inherits_figures(spawn):
    process = spawn("-c", FORKING)
    process.wait()
    assert process.output.read_text() == "{}\nreleased by the parent\n"
