"""A backend that is down or silent gives an error, never a skip, and forgets nothing."""

import json
import socket
import sys

import pytest

from outbox.errors import ConfigurationError
from outbox.leader import BackendError, Elected, Election, Skipped, current_lease
from tests.leader.contender import connect
from tests.leader.fixtures import SLOW_SERVERS
from tests.support.waiting import wait_for


@pytest.mark.parametrize("kind", ["etcd", *SLOW_SERVERS])
def test_a_restart_is_an_error_and_keeps_the_lease_and_its_number(request, kind, name):
    server = request.getfixturevalue(f"{kind}_server")
    election = Election(connect(server.url, timeout=60), name, lease_time=600)
    with election.hold() as lease:
        server.kill()
        try:
            assert type(election.run(pytest.fail).error) is BackendError
            with pytest.raises(BackendError):
                lease.extend()
        finally:
            server.start()
        wait_for(lambda: election.run(pytest.fail) == Skipped())
        lease.extend()
    assert election.run(lambda: current_lease().fencing_number) == Elected(lease.fencing_number + 1)


@pytest.fixture
def silent_address():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        yield f"127.0.0.1:{silent.getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "mysql+pymysql", "http", "kubernetes"])
def test_a_server_that_never_answers_is_a_failure(scheme, silent_address, tmp_path):
    url = f"{scheme}://user:secret@{silent_address}/shop"
    if scheme == "kubernetes":
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://{silent_address}"}}],
            "users": [{"name": "u", "user": {"token": "secret"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        url = f"kubernetes:{tmp_path / 'config'}"
    error = Election(connect(url, timeout=0.1), "job").run(pytest.fail).error
    assert type(error) is BackendError
    assert "secret" not in str(error)


@pytest.mark.parametrize(
    ("module", "url", "extra"),
    [
        ("sqlalchemy", "sqlite:///leases.db", "sql"),
        ("etcd3gw.client", "http://127.0.0.1:1", "etcd"),
        ("kubernetes.client", "kubernetes:no-such-file", "kubernetes"),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, module, url, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigurationError, match=rf"\[{extra}\]"):
        connect(url)


FORKING = """
import os, sys
from outbox.leader import Election
from tests.leader.contender import connect

election = Election(connect(sys.argv[1], timeout=60), sys.argv[2], slots=2)
election.run_if_leader(int)
child = os.fork()
results = {election.run_if_leader(lambda: "ran") for _ in range(20)}
if child:
    os.wait()
print(results)
"""


@pytest.mark.parametrize("kind", ["etcd", *SLOW_SERVERS])
def test_a_forked_worker_and_its_parent_share_a_backend(request, kind, name, spawn):
    url = request.getfixturevalue(f"{kind}_server").url
    process = spawn("-c", FORKING, url, name, cwd=request.config.rootpath)
    assert process.wait() == 0
    assert process.output.read_text() == "{'ran'}\n" * 2
