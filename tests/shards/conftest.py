"""The tests of a module share two shards behind one mongos."""

import uuid

import pytest
from click.testing import CliRunner
from pymongo import MongoClient

from outbox.cli import cli
from tests.support.mongo import mongodb


@pytest.fixture(scope="module")
def cluster():
    with mongodb("sharded") as mongos:
        yield mongos


@pytest.fixture
def mongo_url(cluster):
    name = f"test_{uuid.uuid4().hex[:12]}"
    yield f"{cluster.url}/{name}"
    with MongoClient(cluster.url) as client:
        client.drop_database(name)


@pytest.fixture
def command(outbox_env):
    def run(line, **env):
        return CliRunner().invoke(cli, line, env=outbox_env | env, catch_exceptions=False)

    return run


@pytest.fixture
def shards(command, store):
    """Shards the outbox, and gives the shards' names, the database's primary first."""
    result = command("init --shard --json")
    assert result.exit_code == 0, result.output
    return store.collections.meta.find_one("shards")["names"]
