from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from tests.manage.helpers import URL
from tests.web.server import ok, problem

EVENT = {"routingKey": "k"}


def test_the_publish_rate_holds_across_servers_and_routes(serve, admin, db):
    one, other = serve(), serve()
    tokens = {name: admin.for_tenant(name).tokens.create().token for name in ("acme", "zeta")}
    # One event takes 1,000 s of this rate, so however slow the test is, one alone may pass.
    ok(one.put("tenants/*/limits", json={"publishRate": 0.001}))
    ok(one.put("tenants/zeta/limits", json={"publishRate": 100_000}))

    def publish(number):
        client = (one, other)[number % 2].using(tokens["acme"])
        if number % 3 == 0:
            return client.post("/exchange/events", headers={"x-wq-rkey": "k"})
        if number % 3 == 1:
            return client.post("event-batches", json={"events": [EVENT]})
        return client.post("events", json=EVENT)

    with ThreadPoolExecutor(12) as pool:
        refused = [answer for answer in pool.map(publish, range(12)) if answer.status_code != 202]
    assert len(refused) == 11
    for answer in refused:
        assert "0.001 events a second" in problem(answer, 429)
        assert 700 < int(answer.headers["retry-after"]) <= 1000
    assert db.outbox_events.count_documents({}) == 1

    for _ in range(3):
        ok(other.using(tokens["zeta"]).post("events", json=EVENT), 202)
        ok(one.post("events?tenant=acme", json=EVENT), 202)
    ok(one.put("tenants/*/limits", json={}))
    ok(other.using(tokens["acme"]).post("events", json=EVENT), 202)


def test_a_rate_allows_one_second_ahead_and_a_batch_runs_into_debt(store):
    tenants, now = store.tenants, store.clock.now()
    assert [tenants.use_rate("a", 0.25, now) == 0 for _ in range(5)] == [True] * 4 + [False]
    assert tenants.use_rate("a", 10, now + timedelta(seconds=0.5)) == 0
    assert round(tenants.use_rate("a", 0.25, now + timedelta(seconds=1))) == 9
    assert tenants.use_rate("a", 0.25, now + timedelta(seconds=10.5)) == 0


def test_a_tenants_token_stays_within_the_highest_cap(api, admin):
    tenant = api.using(admin.for_tenant("acme").tokens.create().token)
    admin.for_tenant("acme").endpoints.add("old", URL, max_concurrency=10_000)
    admin.tenants.set_limits("*", max_concurrency=20, publish_rate=5)
    admin.tenants.set_limits("acme", max_concurrency=10)
    limits = ok(tenant.get("tenants/acme/limits"))
    assert (limits["maxConcurrency"], limits["publishRate"], limits["maxTimeout"]) == (10, 5, 30)

    new = {"name": "new", "url": URL}
    assert "at most 10" in problem(tenant.post("endpoints", json=new | {"maxConcurrency": 11}), 403)
    assert ok(tenant.post("endpoints", json=new), 201)["maxConcurrency"] == 10
    problem(tenant.patch("endpoints/new", json={"maxConcurrency": 11}), 403)
    ok(tenant.patch("endpoints/old", json={"rateLimit": 1}))
    ok(api.patch("endpoints/new?tenant=acme", json={"maxConcurrency": 11}))
    bind = {"x-wq-rkey": "#", "x-wq-queue": "q", "x-wq-link": f'<{URL}>; rel="wq"'}
    ok(tenant.post("/queue/q"), 201)
    ok(tenant.post("/exchange/events/bind", headers=bind), 201)
    assert ok(tenant.get("endpoints/q"))["maxConcurrency"] == 10
