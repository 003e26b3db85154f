import re
import socket

import pytest

from outbox import ConfigurationError, testing
from outbox.local.ports import free_port, is_listening
from outbox.web import webhooq
from outbox.web.server import check_address
from tests.manage.helpers import URL, only
from tests.web.server import ADMIN_TOKEN, Client, ok, problem

TO_QUEUE = {"x-wq-rkey": "#", "x-wq-queue": "theirs", "x-wq-link": f'<{URL}>; rel="wq"'}
# Every route, aimed at what the other tenant has, and the answer to a stranger's token.
ROUTES = {
    "POST /api/v1/events": (202, {"json": {"routingKey": "k", "eventId": "theirs"}}),
    "POST /api/v1/event-batches": (
        404,
        {"json": {"events": [{"routingKey": "k", "exchange": "theirs"}]}},
    ),
    "GET /api/v1/events": (200, {}),
    "GET /api/v1/events/{eventId}": (404, {}),
    "POST /api/v1/event-replays/{eventId}": (404, {}),
    "GET /api/v1/event-documents/{ref}": (404, {}),
    "POST /api/v1/event-replays": (200, {"json": {}}),
    "GET /api/v1/deliveries": (200, {}),
    "GET /api/v1/deliveries/{id}": (404, {}),
    "GET /api/v1/deliveries/{id}/attempts": (404, {}),
    "POST /api/v1/deliveries/{id}/replay": (404, {}),
    "POST /api/v1/deliveries/{id}/cancel": (404, {}),
    "POST /api/v1/delivery-replays": (200, {"json": {}}),
    "POST /api/v1/endpoints": (404, {"json": {"name": "a", "url": URL, "source": "theirs"}}),
    "GET /api/v1/endpoints": (200, {}),
    "GET /api/v1/endpoints/{name}": (404, {}),
    "PATCH /api/v1/endpoints/{name}": (404, {"json": {"url": URL}}),
    "DELETE /api/v1/endpoints/{name}": (404, {}),
    "POST /api/v1/endpoints/{name}/pause": (404, {}),
    "POST /api/v1/endpoints/{name}/resume": (404, {}),
    "GET /api/v1/endpoints/{name}/secret": (404, {}),
    "POST /api/v1/endpoints/{name}/rotate-secret": (404, {}),
    "POST /api/v1/endpoints/{name}/test": (404, {}),
    "POST /api/v1/exchanges": (201, {"json": {"name": "theirs"}}),
    "GET /api/v1/exchanges": (200, {}),
    "GET /api/v1/exchanges/{name}": (404, {}),
    "DELETE /api/v1/exchanges/{name}": (404, {}),
    "POST /api/v1/bindings": (404, {"json": {"key": "#", "endpoint": "theirs"}}),
    "GET /api/v1/bindings": (200, {}),
    "DELETE /api/v1/bindings": (404, {"params": {"key": "k", "endpoint": "theirs"}}),
    "POST /api/v1/tokens": (403, {}),
    "GET /api/v1/tokens": (403, {}),
    "DELETE /api/v1/tokens/{id}": (403, {}),
    "POST /exchange/{name}": (400, {"headers": TO_QUEUE}),
    "POST /exchange/{name}/publish": (400, {"headers": TO_QUEUE}),
    "DELETE /exchange/{name}": (404, {}),
    "POST /queue/{name}": (201, {}),
    "DELETE /queue/{name}": (404, {}),
    "POST /exchange/{name}/bind": (400, {"headers": TO_QUEUE}),
    "DELETE /exchange/{name}/bind": (404, {"headers": TO_QUEUE}),
}


@pytest.mark.parametrize("owner", ["default", "acme"])
def test_every_route_with_another_tenants_token_and_with_none(
    api, admin, db, settings, receiver, owner
):
    paths = ok(api.using(None).get("openapi.json"))["paths"]
    served = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    served |= {f"{method} {r.path}" for r in webhooq.router.routes for method in r.methods}
    assert served == set(ROUTES)

    receiver.respond = lambda request: 500
    victim = admin.for_tenant(owner)
    victim.endpoints.add("theirs", receiver.url(), keys="k")
    victim.exchanges.add("theirs")
    victim.queues.add("theirs")
    victim.queues.bind("theirs", URL, source="theirs", key="#", method="POST")
    victim.events.publish("k", event_id="theirs")
    victim.events.publish("unrouted", event_id="theirs-unrouted")
    testing.drain(db, **settings.given | {"max_attempts": 1})
    victim.events.publish("k", event_id="theirs-unclaimed")
    ids = {"ref": victim.events.get("theirs").ref, "id": only(victim.deliveries.list()).id}
    revoked = victim.tokens.create()
    victim.tokens.revoke(revoked.id)
    kept = victim.tokens.create()

    def stored():
        query = {"$or": [{"tenant": owner}, {"_id": f"{owner}:theirs"}]}
        return {name: list(db[name].find(query)) for name in db.list_collection_names()}

    before = stored()
    for number, (route, (status, options)) in enumerate(ROUTES.items()):
        method, path = route.split()
        known = {"id": kept.id} if "tokens" in path else ids
        path = re.sub(r"{(\w+)}", lambda match, known=known: known.get(match[1], "theirs"), path)
        for token in (None, "guess", revoked.token):
            answer = api.using(token).request(method, path, **options)
            problem(answer, 401)
            assert answer.headers["www-authenticate"] == "Bearer"
        stranger = api.using(admin.for_tenant(f"stranger{number}").tokens.create().token)
        for tenant in (owner, "*"):
            problem(stranger.request(method, f"{path}?tenant={tenant}", **options), 403)
        answer = stranger.request(method, path, **options)
        assert answer.status_code == status, (route, answer.text)
        assert status != 200 or "theirs" not in answer.text
        assert '"duplicate":true' not in answer.text
    assert stored() == before
    assert len(ok(api.using(kept.token).get("endpoints"))["items"]) == 2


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
    ]
    for headers in foreign:
        for path in ("/queue/q", "/nowhere"):
            assert "OUTBOX_API_TOKEN" in problem(api.post(path, headers=headers), 403)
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
    server.wait_until(lambda: is_listening(port), "listen")
    ok(Client(port, ADMIN_TOKEN).post("events", json={"routingKey": "k"}), 202)
    assert server.stop() == 0
    assert ADMIN_TOKEN not in server.log
