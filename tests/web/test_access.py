import socket

import pytest

from outbox import ConfigurationError
from outbox.local.ports import free_port, is_listening
from outbox.web import create_app
from tests.support.mongo import mongodb
from tests.web.server import ADMIN_TOKEN, Client, ok, problem


def test_a_token_made_on_one_server_works_and_is_revoked_on_another(serve):
    one, other = serve(), serve()
    new = ok(one.post("tokens?tenant=acme", json={"name": "ci"}), 201)
    assert ok(other.using(new["token"]).get("exchanges/events"))["tenant"] == "acme"
    assert new["token"] not in one.get("tokens?tenant=*").text
    ok(one.delete(f"tokens/{new['id']}?tenant=acme"), 204)
    problem(other.using(new["token"]).get("exchanges/events"), 401)


@pytest.mark.parametrize("token", [None, "", " "])
def test_no_app_is_made_without_the_administrators_token(settings, token):
    with pytest.raises(ConfigurationError, match=r"OUTBOX_API_TOKEN.*openssl rand"):
        create_app(settings, api_token=token)


def test_a_tenant_is_told_of_no_setting(api, admin):
    tenant = api.using(admin.for_tenant("acme").tokens.create().token)
    private = {"name": "a", "url": "http://10.0.0.1/"}  # It is refused before any connection.
    assert "OUTBOX_ALLOW_NETWORKS" in problem(api.post("endpoints", json=private), 400)
    assert problem(tenant.post("endpoints", json=private), 400).endswith("from the internet")
    batch = {"events": [{"routingKey": "k", "payload": "x" * 1_100_000}]}
    detail = problem(tenant.post("event-batches", json=batch), 413)
    assert "over the limit" in detail
    assert "OUTBOX_" not in detail


def test_a_mistake_in_json_quotes_no_secret(api):
    assert "hush" not in problem(api.post("endpoints", data='{"secret" "hush"}'), 400)


def test_a_short_token_is_refused_where_it_alone_would_protect_cookies(settings):
    with pytest.raises(ConfigurationError, match="short enough to guess"):
        create_app(type(settings)(**settings.given | {"api_token": "hush", "secret_key": None}))


def test_the_command_serves_and_stops_and_explains_a_taken_port_or_a_missing_token(stack):
    port = free_port()
    server = stack.run("outbox", "serve", "--port", port, OUTBOX_API_TOKEN=ADMIN_TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ("outbox", "serve", "--port", taken.getsockname()[1])
        second, tokenless = stack.run(*command, OUTBOX_API_TOKEN=ADMIN_TOKEN), stack.run(*command)
        assert (second.wait(), tokenless.wait()) == (2, 2)
    assert "another --port" in second.log
    assert "set OUTBOX_API_TOKEN" in tokenless.log
    server.wait_until(lambda: is_listening(port), "listen")
    ok(Client(port, ADMIN_TOKEN).post("events", json={"routingKey": "k"}), 202)
    assert server.stop() == 0
    assert ADMIN_TOKEN not in server.log


def test_the_command_stops_on_sigterm_while_mongodb_is_down(stack):
    port = free_port()
    with mongodb(replica_set=None) as mongo:
        # With this option, a server that waits for MongoDB as it stops never ends within the test.
        url = f"{mongo.url.partition('?')[0].rstrip('/')}/shop?serverSelectionTimeoutMS=3600000"
        env = {"OUTBOX_API_TOKEN": ADMIN_TOKEN, "OUTBOX_MONGO_URL": url, "OUTBOX_MONGO_TIMEOUT": 2}
        server, api = stack.run("outbox", "serve", "--port", port, **env), Client(port, ADMIN_TOKEN)
        server.wait_until(lambda: is_listening(port) and api.get("tokens").ok, "answer")
    problem(api.get("tokens"), 503)
    assert server.stop() == 0
