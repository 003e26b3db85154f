import json
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import time_machine
from sqlalchemy import create_engine, event, text

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader import BackendError, Elected, Election, Skipped, SqlLeases, current_lease
from tests.leader.fixtures import slow

SERVERS = [slow(name) for name in ("postgres", "mariadb", "mysql")]


@pytest.fixture(params=["sqlite", *SERVERS])
def url(request):
    return request.getfixturevalue(f"{request.param}_server").url


def test_nodes_that_start_together_create_the_table_and_elect_one(url, name):
    def acquire(owner):
        backend = SqlLeases(url, table=name, timeout=60)
        return backend.acquire("job", slots=1, owner=owner, node=owner, lease_time=600)

    with ThreadPoolExecutor(6) as pool:
        assert sum(grant is not None for grant in pool.map(acquire, "abcdef")) == 1


def test_no_collation_takes_two_names_for_one(url, name):
    backend = SqlLeases(url, timeout=60)
    for ending in ("e", "E", "é", "😀" * 470):
        assert Election(backend, name + ending, min_hold=600).run(int) == Elected(0)
    assert [holder.name for holder in backend.snapshot(name + "e")] == [name + "e"]


def test_an_engine_of_the_callers_commits_at_once_and_skips_with_one_read(url, name):
    engine, statements = create_engine(url), []
    election = Election(SqlLeases(engine, timeout=60), name, lease_time=600)
    with election.hold():
        assert Election(SqlLeases(url, timeout=60), name).run(pytest.fail) == Skipped()
        event.listen(engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
        assert election.run(pytest.fail) == Skipped()
        assert [statement.split()[0] for statement in statements] == ["SELECT"]
    with engine.connect() as connection:  # The caller's own transactions still roll back.
        connection.execute(text("DELETE FROM outbox_leases"))
    assert election.run(lambda: current_lease().fencing_number) == Elected(2)
    engine.dispose()


@pytest.mark.parametrize("url", SERVERS, indirect=True)
def test_the_clock_is_the_databases(url, name):
    election = Election(SqlLeases(url, timeout=60), name, lease_time=600)
    with election.hold(), time_machine.travel("2099-01-01"):
        assert election.run(pytest.fail) == Skipped()


def test_the_stored_form_and_a_locked_sqlite_file(sqlite_server):
    assert Election(SqlLeases(sqlite_server.url, timeout=60), "job").run(int) == Elected(0)
    with closing(sqlite3.connect(sqlite_server.url.removeprefix("sqlite:///"))) as database:
        [(name, version, record)] = database.execute(
            "SELECT name, version, record FROM outbox_leases"
        )
        database.execute("BEGIN EXCLUSIVE")
        result = Election(SqlLeases(sqlite_server.url, timeout=0.1), "job").run(pytest.fail)
    assert type(result.error) is BackendError
    assert (name, version, json.loads(record)["fencingNumber"]) == ("job", 2, 1)
    assert set(json.loads(record)["slots"]["0"]) == {
        *("owner", "node", "fencingNumber", "released"),
        *("acquiredAt", "renewedAt", "expiresAt", "freeAt"),
    }


@pytest.mark.parametrize(
    ("bad", "advice"),
    [
        ("sqlite://", "name a file"),
        ("sqlite:///:memory:", "name a file"),
        ("sqlite:///file::memory:?uri=true", "name a file"),
        ("sqlite:///file:leases?mode=memory&cache=shared&uri=true", "name a file"),
        ("oracle://user:secret@127.0.0.1/shop", "postgresql, mysql"),
        ("postgresql+asyncpg://user:secret@127.0.0.1/shop", "blocking"),
        ("postgresql://user:secret@127.0.0.1:port/shop", "URL"),
        ("secret", "URL"),
        (None, "URL"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(bad, advice):
    with pytest.raises(InvalidInput, match=advice) as refusal:
        SqlLeases(bad)
    assert "secret" not in str(refusal.value)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(ConfigurationError, match=r"driver for mysql\+pymysql"):
        SqlLeases("mysql+pymysql://127.0.0.1:1/shop")
