"""The guard at the moment of connecting, TLS and the proxy. Every address here is loopback."""

import asyncio
import base64
import socket
import threading

import pytest

from outbox.endpoints.webhook import connections
from outbox.errors import ConfigurationError
from outbox.model.reply import Outcome
from tests.support.wire import OK, as_proxy, local_tls, raw_server, says


@pytest.fixture
def names(monkeypatch):
    """Stands in for DNS."""
    known = {"hooks.test": ["127.0.0.1"], "other.test": ["127.0.0.1"]}

    def look_up(host):
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return known[host]() if callable(known[host]) else known[host]

    monkeypatch.setattr(connections, "look_up", look_up)
    return known


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "0177.0.0.1", "[::ffff:127.0.0.1]"]
)
def test_loopback_is_refused_by_default_however_it_is_spelled(make_rig, host):
    with raw_server(says(OK)) as server:
        reply = make_rig(allow_networks=()).send(f"http://{host}:{server.port}/")
    assert (reply.outcome, server.connections) == (Outcome.FAILED, 0)
    assert "OUTBOX_ALLOW_NETWORKS" in reply.summary


def test_an_allowed_numeric_address_works(rig, receiver):
    assert rig.send(f"http://2130706433:{receiver.port}/").outcome is Outcome.SUCCEEDED


def test_only_the_allowed_addresses_of_a_name_are_tried(make_rig, receiver, names):
    names["hooks.test"] = ["127.0.0.2", "127.0.0.1"]
    url = f"http://hooks.test:{receiver.port}/"
    assert make_rig(allow_networks="127.0.0.2").send(url).summary == "cannot connect"
    assert make_rig(allow_networks="127.0.0.1").send(url).outcome is Outcome.SUCCEEDED


def test_the_socket_is_guarded_whatever_the_resolver_lets_by(make_rig, receiver, monkeypatch):
    monkeypatch.setattr(connections, "is_allowed", lambda *_: True)
    monkeypatch.setattr(connections, "look_up", lambda host: ["127.0.0.1"])
    reply = make_rig(allow_networks=()).send(f"http://hooks.test:{receiver.port}/")
    assert "127.0.0.1 is not a public address" in reply.detail
    assert not receiver.requests


def test_a_name_that_does_not_resolve_fails(rig, names):
    reply = rig.send("http://missing.test/")
    assert (reply.outcome, reply.summary) == (Outcome.FAILED, "the host name did not resolve")


def test_slow_look_ups_do_not_hold_up_another_endpoint(rig, receiver, names):
    release = threading.Event()
    slow = {f"slow{n}.test": lambda: release.wait(60) and ["127.0.0.1"] for n in range(20)}
    names.update(slow)

    async def race():
        sends = [rig.sending(rig.endpoint(f"http://{name}:{receiver.port}/")) for name in slow]
        waiting = asyncio.gather(*sends)
        await asyncio.sleep(0)
        try:
            return await rig.sending(rig.endpoint(f"http://hooks.test:{receiver.port}/"))
        finally:
            release.set()
            await waiting

    assert rig.run(race()).outcome is Outcome.SUCCEEDED


def test_https_needs_a_trusted_certificate_for_that_name(make_rig, tmp_path, names):
    ca_file, tls = local_tls(tmp_path, "hooks.test")
    trusting = make_rig(ca_file=ca_file)
    with raw_server(says(OK), tls) as server:
        unknown_ca = make_rig().send(f"https://hooks.test:{server.port}/")
        wrong_name = trusting.send(f"https://other.test:{server.port}/")
        assert not server.heads
        assert trusting.send(f"https://hooks.test:{server.port}/").outcome is Outcome.SUCCEEDED
    for reply in (unknown_ca, wrong_name):
        assert (reply.outcome, reply.summary) == (Outcome.FAILED, "TLS certificate refused")
    assert "mismatch" in wrong_name.detail


def test_a_ca_file_without_certificates_is_refused(make_rig, tmp_path):
    (tmp_path / "ca.pem").write_text("not PEM")
    with pytest.raises(ConfigurationError, match="OUTBOX_CA_FILE"):
        make_rig(ca_file=tmp_path / "ca.pem")


def test_http_and_https_go_through_the_proxy_which_alone_sees_its_login(make_rig, tmp_path, names):
    ca_file, tls = local_tls(tmp_path, "hooks.test")
    with raw_server(as_proxy) as proxy, raw_server(says(OK), tls) as server:
        rig = make_rig(proxy_url=f"http://me:pa%24s@127.0.0.1:{proxy.port}", ca_file=ca_file)
        urls = [f"https://hooks.test:{server.port}/h", "http://hooks.test:81/a%2Fb?x=%2B"]
        assert [rig.send(url).outcome for url in urls] == [Outcome.SUCCEEDED] * 2
    assert [head.split()[:2] for head in proxy.heads] == [
        ["CONNECT", f"hooks.test:{server.port}"],
        ["POST", urls[1]],
    ]
    login = base64.b64encode(b"me:pa$s").decode()
    assert all(f"Proxy-Authorization: Basic {login}" in head for head in proxy.heads)
    assert login not in server.heads[0]


def test_behind_a_private_proxy_the_target_is_still_guarded(make_rig, names):
    with raw_server(says(OK)) as proxy:
        rig = make_rig(proxy_url=proxy.url, allow_networks=())
        for host in ("127.0.0.1", "hooks.test"):
            assert "OUTBOX_ALLOW_NETWORKS" in rig.send(f"http://{host}:{proxy.port}/").summary
        assert not proxy.heads
        assert rig.send("http://known-to-the-proxy.test/").outcome is Outcome.SUCCEEDED


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_that_is_down_or_refuses_our_login_costs_no_attempt(make_rig, names, scheme):
    with raw_server(says(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")) as proxy:
        refused = make_rig(proxy_url=proxy.url).send(f"{scheme}://hooks.test/")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        rig = make_rig(proxy_url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        down = rig.send(f"{scheme}://hooks.test/")
    unnamed = make_rig(proxy_url="http://missing.test").send(f"{scheme}://hooks.test/")
    for reply in (refused, down, unnamed):
        assert reply.outcome is Outcome.UNAVAILABLE
        assert "OUTBOX_PROXY_URL" in reply.summary


def test_proxies_in_the_environment_are_ignored(make_rig, receiver, monkeypatch):
    with raw_server(says(OK)) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        make_rig().send(receiver.url())
    assert (len(receiver.requests), proxy.connections) == (1, 0)
