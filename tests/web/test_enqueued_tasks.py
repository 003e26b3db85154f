"""An enqueued task names code to run, so HTTP can neither write one, nor read it, nor get it."""

import pytest
from celery import Celery

from outbox import Forbidden
from outbox.endpoints.handler.celery_app import TASK_HANDLER
from outbox.endpoints.handler.declaring import Declarations
from outbox.model.tasks import TASKS_EXCHANGE, TASKS_TENANT
from tests.manage.helpers import URL
from tests.web.server import ok, problem

ARGUMENT = "4111-1111"


def test_not_even_the_administrator_can_forge_read_or_bind_to_a_task(
    serve, admin, outbox, store, db, drain, receiver
):
    api = serve()
    ours = {"tenant": TASKS_TENANT}
    with Celery(set_as_current=False) as app:
        task_id = outbox.enqueue(app.signature("shop.charge", [ARGUMENT]))
    Declarations(store, [TASK_HANDLER]).declare()
    event, key = {"routingKey": "k"}, {"x-wq-rkey": "k"}
    for path, options in {
        "events": {"json": event},
        "event-batches": {"json": {"events": [event]}},
        "/exchange/events/publish": {"headers": key},
        "endpoints": {"json": {"name": "a", "url": URL}},
        "exchanges": {"json": {"name": "a"}},
        "bindings": {"json": {"key": "#", "exchange": "events"}},
        "/queue/a": {},
        "endpoints/celery/test": {},
        "endpoints/celery/backfill": {},
        "tokens": {},
        "portal-links": {},
    }.items():
        assert "reserved" in problem(api.post(path, params=ours, **options), 403)
    problem(api.delete("endpoints/celery", params=ours), 403)
    ok(api.post("endpoints/celery/pause", params=ours))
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
        shown = ok(client.get(f"events/{task_id}?tenant=*"))
        assert (shown["payload"], shown["payloadBase64"]) == (None, None)
    preview = api.post("endpoints/feed/preview?tenant=*", json={"eventId": task_id})
    assert ARGUMENT not in str(ok(preview))
    assert ARGUMENT in admin.for_tenant("*").events.get(task_id).payload
