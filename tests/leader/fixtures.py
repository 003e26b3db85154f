"""One shared server for each lease backend. tests/deploy and tests/guides use them too."""

from types import SimpleNamespace

import pytest

from tests.leader.servers import Etcd, KubeApiServer, MySql, PgBouncer, Postgres


def slow(value):
    return pytest.param(value, marks=pytest.mark.compat)


SLOW_NAMES = ("postgres", "pgbouncer", "mariadb", "mysql", "kubernetes")
SLOW_SERVERS = [slow(name) for name in SLOW_NAMES]


@pytest.fixture
def sqlite_server(tmp_path):
    return SimpleNamespace(url=f"sqlite:///{tmp_path / 'leases.db'}")


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer_server(tmp_path_factory, postgres_server):
    with PgBouncer(tmp_path_factory.mktemp("pgbouncer"), postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server(tmp_path_factory):
    with MySql(tmp_path_factory.mktemp("mariadb"), mariadb=True) as server:
        yield server


@pytest.fixture(scope="session")
def mysql_server(tmp_path_factory):
    with MySql(tmp_path_factory.mktemp("mysql")) as server:
        yield server


@pytest.fixture(scope="module")  # It is quick to start, and busy even when it has no client.
def etcd_server(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture(scope="session")
def kubernetes_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with Etcd(folder) as etcd, KubeApiServer(folder, etcd) as server:
        yield server
