"""Fixtures that give each test an empty database. pytest loads this for every project, so it
imports the outbox only when a test asks for one of them.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

_SERVER_VARIABLE = "TEST_MONGO_URL"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("outbox").addoption(
        "--outbox-mongo-url",
        default=os.environ.get(_SERVER_VARIABLE),
        help=f"A MongoDB replica set for the tests' databases. The default is {_SERVER_VARIABLE}, "
        "or else a server that is started for the run.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.hasplugin("django"):  # pytest-django has a `db` of its own
        config.pluginmanager.register(_ShortName(), "outbox-db")


@pytest.fixture(scope="session")
def outbox_mongo_server(
    pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[str]:
    """The URL of the MongoDB for tests. OUTBOX_MONGO_URL is never used: it may be production's."""
    if url := pytestconfig.getoption("outbox_mongo_url"):
        yield url
        return
    from outbox.local.servers import Mongod

    folder = tmp_path_factory.mktemp("outbox-mongo")
    with Mongod(folder) as server:
        yield server.url
    shutil.rmtree(folder)


@pytest.fixture
def outbox_mongo_url(outbox_mongo_server: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """The URL of an empty database, which is OUTBOX_MONGO_URL during the test."""
    from pymongo import MongoClient

    name, server = f"test_{uuid.uuid4().hex[:12]}", urlsplit(outbox_mongo_server)
    options = dict(parse_qsl(server.query))
    if server.username and server.scheme == "mongodb":  # the path also says where the user is
        options.setdefault("authSource", server.path.strip("/") or "admin")
    url = f"{server.scheme}://{server.netloc}/{name}?{urlencode(options)}".removesuffix("?")
    monkeypatch.setenv("OUTBOX_MONGO_URL", url)
    yield url
    client: MongoClient[Any]
    with MongoClient(url) as client:
        client.drop_database(name)


@pytest.fixture
def outbox_db(outbox_mongo_url: str) -> Iterator[Any]:
    """An empty PyMongo database with the outbox's indexes."""
    from pymongo import MongoClient

    from outbox.testing.database import opened

    client: MongoClient[Any]
    with MongoClient(outbox_mongo_url) as client:
        with opened(client.get_default_database()) as (store, _):
            store.prepare()
        yield client.get_default_database()


class _ShortName:
    @pytest.fixture
    def db(self, outbox_db: Any) -> Any:
        """The same as `outbox_db`."""
        return outbox_db
