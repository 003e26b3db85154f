"""An enqueued task names code to run, so HTTP can neither write one, nor read it, nor get it."""

import pytest

from outbox import Forbidden
from outbox.model.tasks import TASKS_EXCHANGE, TASKS_TENANT
from tests.manage.helpers import URL
from tests.web.server import ok, problem

ARGUMENT = "4111-1111"


def test_not_even_the_administrator_can_forge_read_or_bind_to_a_task(
    serve, admin, db, drain, receiver
):
    api = serve()
    ours = {"tenant": TASKS_TENANT}
    db.outbox_events.insert_one(
        ours | {"exchange": TASKS_EXCHANGE, "eventId": "t", "routingKey": "k", "payload": ARGUMENT}
    )
    event, key = {"routingKey": "k"}, {"x-wq-rkey": "k"}
    for path, options in {
        "events": {"json": event},
        "event-batches": {"json": {"events": [event]}},
        "/exchange/events/publish": {"headers": key},
        "endpoints": {"json": {"name": "a", "url": URL}},
        "exchanges": {"json": {"name": "a"}},
        "bindings": {"json": {"key": "#", "exchange": "events"}},
        "/queue/a": {},
        "tokens": {},
        "portal-links": {},
    }.items():
        assert "reserved" in problem(api.post(path, params=ours, **options), 403)
    by_host = serve(tenant_from_host=True)
    problem(by_host.post("events", json=event, headers={"Host": TASKS_TENANT}), 403)
    problem(api.delete(f"tenants/{TASKS_TENANT}"), 403)
    problem(api.get(f"tenants/{TASKS_TENANT}/export"), 403)
    with pytest.raises(Forbidden):
        admin.for_tenant(TASKS_TENANT).restricted()

    for tenant in ("default", "*"):
        feed = {"name": "feed", "url": receiver.url(), "keys": ["#"]}
        ok(api.post("endpoints", params={"tenant": tenant}, json=feed), 201)
        for path, body in {
            "endpoints": feed | {"name": "other", "source": TASKS_EXCHANGE},
            "bindings": {"source": TASKS_EXCHANGE, "key": "#", "endpoint": "feed"},
            "exchanges": {"name": TASKS_EXCHANGE},
            "events": event | {"exchange": TASKS_EXCHANGE},
        }.items():
            problem(api.post(path, params={"tenant": tenant}, json=body), 400)
    drain()
    assert not receiver.requests
    assert db.outbox_events.count_documents({}) == 1

    support = api.using(admin.for_tenant("*").tokens.create(scopes=["read"]).token)
    for client in (api, support):
        shown = ok(client.get("events/t?tenant=*"))
        assert (shown["payload"], shown["payloadBase64"]) == (None, None)
    assert admin.for_tenant("*").events.get("t").payload == ARGUMENT
