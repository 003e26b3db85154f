import subprocess

import pytest
import requests

from outbox.errors import InvalidInput
from outbox.leader import BackendError, Elected, Election, EtcdLeases, Skipped
from outbox.leader.backends import etcd
from outbox.leader.lease import monotonic
from outbox.local.ports import free_port
from tests.leader.servers import Etcd
from tests.support.waiting import wait_for


def test_etcds_timer_ends_a_lease_whatever_the_clocks_say(etcd_server, name, monkeypatch):
    backend = EtcdLeases(etcd_server.url, timeout=60)

    def acquire(name, owner, lease_time):
        return backend.acquire(name, slots=1, owner=owner, node=owner, lease_time=lease_time)

    asked_at = monotonic()
    assert acquire(f"{name}-long", "a", 600)
    assert acquire(f"{name}-short", "a", 1.5)
    monkeypatch.setattr(etcd, "server_time", lambda headers: 4 * 10**12)
    assert acquire(f"{name}-long", "b", 600) is None
    monkeypatch.setattr(etcd, "server_time", lambda headers: 0)
    wait_for(lambda: acquire(f"{name}-short", "b", 600))
    assert monotonic() - asked_at >= 1.5


def test_a_minimum_hold_ends(etcd_server, name):
    election = Election(EtcdLeases(etcd_server.url, timeout=60), name, min_hold=0.5, lease_time=600)
    asked_at = monotonic()
    assert election.run(int) == Elected(0)
    wait_for(lambda: election.run(int) == Elected(0))
    assert monotonic() - asked_at >= 0.5


def test_a_member_that_is_down_is_passed_over_and_prefixes_keep_apart(etcd_server, name):
    urls = f"http://127.0.0.1:{free_port()}, {etcd_server.url}"
    with Election(EtcdLeases(urls, timeout=60), name, lease_time=600).hold():
        assert Election(EtcdLeases(etcd_server.url, timeout=60), name).run(int) == Skipped()
        other = EtcdLeases(urls, key_prefix="änother/", timeout=60)
        assert Election(other, name).run(int) == Elected(0)
        assert Election(EtcdLeases(urls, timeout=60), f"{name}/record").run(int) == Elected(0)


def require_a_user(server, **tls):
    for path, body in [
        ("user/add", {"name": "root", "password": "p@ss,secret"}),
        ("user/grant", {"user": "root", "role": "root"}),
        ("enable", {}),
    ]:
        requests.post(f"{server.url}/v3/auth/{path}", json=body, **tls).raise_for_status()


def test_a_user_signs_in_and_does_so_again_when_the_token_is_void(tmp_path):
    with Etcd(tmp_path) as server:
        require_a_user(server)
        for user in ("", "root:wrong-secret@"):
            backend = EtcdLeases(server.url.replace("//", f"//{user}"), timeout=60)
            error = Election(backend, "job").run(pytest.fail).error
            assert "admits this user" in str(error)
            assert "secret" not in str(error)
        backend = EtcdLeases(server.url.replace("//", "//root:p%40ss%2Csecret@"), timeout=60)
        assert Election(backend, "job").run(int) == Elected(0)
        backend._members.get()[0]._client.session.headers["Authorization"] = "expired.1"
        assert Election(backend, "job").run(int) == Elected(0)


def test_tls_with_a_client_certificate(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=app"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    with Etcd(tmp_path, certificate=(cert, key)) as server:
        backend = EtcdLeases(server.url, ca_file=cert, cert_file=cert, key_file=key, timeout=60)
        assert Election(backend, "job").run(int) == Elected(0)
        for partial in ({"ca_file": cert}, {"cert_file": cert, "key_file": key}):
            result = Election(EtcdLeases(server.url, **partial), "job").run(pytest.fail)
            assert type(result.error) is BackendError
        require_a_user(server, verify=str(cert), cert=(str(cert), str(key)))
        assert "has a common name" in str(Election(backend, "job").run(pytest.fail).error)


def test_a_gateway_that_is_off_is_named(tmp_path):
    with Etcd(tmp_path, "--enable-grpc-gateway=false") as server:
        result = Election(EtcdLeases(server.url, timeout=60), "job").run(pytest.fail)
    assert "enable-grpc-gateway: true" in str(result.error)


@pytest.mark.parametrize("bad", ["etcd:2379", "", None, "http://u:secret@h:port", "http://a,b"])
def test_a_bad_url_is_explained_without_its_password(bad):
    with pytest.raises(InvalidInput, match="http://") as refusal:
        EtcdLeases(bad)
    assert "secret" not in str(refusal.value)
