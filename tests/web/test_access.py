import socket

import pytest

from outbox import ConfigurationError
from outbox.local.ports import free_port, is_listening
from outbox.web.server import check_address
from tests.web.server import ADMIN_TOKEN, Client, ok, problem


def test_a_token_made_on_one_server_works_and_is_revoked_on_another(serve):
    one, other = serve(), serve()
    new = ok(one.post("tokens?tenant=acme", json={"name": "ci"}), 201)
    assert ok(other.using(new["token"]).get("exchanges/events"))["tenant"] == "acme"
    assert new["token"] not in one.get("tokens?tenant=*").text
    ok(one.delete(f"tokens/{new['id']}?tenant=acme"), 204)
    problem(other.using(new["token"]).get("exchanges/events"), 401)


def test_with_no_token_set_only_this_machine_is_served(serve, admin):
    api = serve(api_token=None)
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8000", "acme.localhost"):
        ok(api.get("events", headers={"Host": host, "Origin": f"http://{host}"}))
    foreign = [
        *({"Host": host} for host in ("shop.example", "127.0.0.1.shop.example", "a@localhost")),
        *({"Origin": origin} for origin in ("https://shop.example", "null", "http://127.0.0.1:1")),
        {"X-Forwarded-For": "192.0.2.1"},
        *(
            {name: "127.0.0.1"}
            for name in ("X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Forwarded", "Via")
        ),
    ]
    for headers in foreign:
        for path in ("/queue/q", "/nowhere"):
            assert "OUTBOX_API_TOKEN" in problem(api.post(path, headers=headers), 403)
    # This is what a bare `proxy_pass` in nginx sends.
    for path, status in (("/api/v1/tokens", b"403"), ("/livez", b"200")):
        with socket.create_connection(("127.0.0.1", api.port), 60) as proxy:
            proxy.sendall(f"GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{api.port}\r\n\r\n".encode())
            assert proxy.recv(12)[9:] == status
    tenant = api.using(admin.tokens.create().token)
    problem(tenant.get("tokens"), 403)
    problem(api.using("obx_mistyped").get("tokens"), 401)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "shop.example"])
def test_any_address_but_loopback_needs_a_token(settings, host):
    with pytest.raises(ConfigurationError, match="OUTBOX_API_TOKEN"):
        check_address(settings, host)
    check_address(type(settings)(api_token=ADMIN_TOKEN), host)


def test_the_command_serves_and_stops_and_explains_a_taken_port(stack):
    port = free_port()
    server = stack.run("outbox", "serve", "--port", port, OUTBOX_API_TOKEN=ADMIN_TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        second = stack.run("outbox", "serve", "--port", taken.getsockname()[1])
        assert second.wait() == 2
    assert "another --port" in second.log
    assert "Behind a proxy" in second.log  # It has no token, and warns of that before it listens.
    server.wait_until(lambda: is_listening(port), "listen")
    ok(Client(port, ADMIN_TOKEN).post("events", json={"routingKey": "k"}), 202)
    assert server.stop() == 0
    assert ADMIN_TOKEN not in server.log
