"""The main job, and all that people read afterwards, on each supported MongoDB."""

from collections import Counter

import pytest
from click.testing import CliRunner
from pymongo import MongoClient
from standardwebhooks import Webhook

from outbox.cli import cli
from tests.dashboard.visitor import Visitor
from tests.support.databases import Databases
from tests.support.dispatching import SECRET, count
from tests.support.mongo import DEPLOYMENTS, mongodb
from tests.support.touring import path_values, read_api, read_pages
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, Server

OLDEST, *OTHERS = DEPLOYMENTS
ORDERS = 30


@pytest.fixture(params=[OLDEST, *(pytest.param(one, marks=pytest.mark.compat) for one in OTHERS)])
def mongo_server(request):
    with mongodb(request.param) as server:
        yield server


@pytest.fixture
def databases(mongo_server):
    with MongoClient(mongo_server.url) as client:
        yield Databases(client)


@pytest.fixture
def api(settings):
    server = Server(settings.changed(api_token=ADMIN_TOKEN))
    yield server.client(ADMIN_TOKEN)
    server.stop()


def test_the_main_job_and_every_page_listing_and_report(
    db, outbox, admin, add_endpoint, receiver, start, api, outbox_env
):
    receiver.respond = lambda request: 500 if request.path == "/failing" else 200
    add_endpoint("shop", ["order.*"])
    add_endpoint("failing", ["refund.*"])
    add_endpoint("paused", ["stock.*"])
    admin.endpoints.pause("paused")
    admin.for_tenant("acme").endpoints.add("crm", receiver.url("/crm"), keys="#")
    admin.tokens.create()
    if db.client.is_mongos:  # the orders then lie on both shards, and transactions span them
        db.client.admin.command("shardCollection", db.orders.full_name, key={"_id": "hashed"})
    start(OUTBOX_MAX_ATTEMPTS=2)

    with db.client.start_session() as session:
        for n in range(ORDERS + 1):
            session.start_transaction()
            db.orders.insert_one({"_id": n}, session=session)
            outbox.publish("order.paid", [n], session=session, event_id=n, ordering_key="shop")
            session.commit_transaction() if n < ORDERS else session.abort_transaction()
    db.outbox_events.insert_many(
        [
            {"eventId": "refund", "routingKey": "refund.made"},
            {"eventId": "held", "routingKey": "stock.low"},
            {"eventId": "theirs", "routingKey": "lead.won", "tenant": "acme"},
            {"eventId": "stray", "routingKey": "nobody.listens"},
            {"eventId": "malformed", "routingKey": "order.paid", "notBefore": "soon"},
        ]
    )
    wanted = {"DONE": ORDERS + 1, "FAILED": 2, "ROUTED": 1}
    wait_for(lambda: {status: count(db.outbox_events, status) for status in wanted} == wanted)
    orders = receiver.wait_for(ORDERS, path="/shop")
    verified = [Webhook(SECRET).verify(one.body, dict(one.headers)) for one in orders]
    assert verified == [[n] for n in range(ORDERS)]

    refused = [*refused_by_the_api(db, api, admin), *refused_pages(api)]
    assert not refused, "\n".join(f"{one.status_code} {one.url} {one.text:.200}" for one in refused)
    for command in ("status", "events", "show refund", "endpoint list", "endpoint show shop"):
        result = CliRunner().invoke(cli, command, env=outbox_env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert "outbox_deliveries{" in api.get("/metrics").text

    receiver.respond = lambda request: 200
    assert admin.deliveries.replay_matching().replayed == 1
    admin.endpoints.resume("paused")
    wait_for(lambda: count(db.outbox_events, "DONE") == ORDERS + 3)
    paths = Counter(request.path for request in receiver.requests)
    assert paths == {"/shop": ORDERS, "/failing": 3, "/paused": 1, "/crm": 1}


def refused_by_the_api(db, api, admin):
    values = {
        "tenant": ["default", "*"],
        "status": ["PENDING", "DONE", "FAILED"],
        "endpoint": ["shop"],
        "eventId": ["refund"],
        "routingKey": ["order.paid"],
        "orderingKey": ["shop"],
        "source": ["events"],
        "since": ["2020-01-01T00:00:00Z"],
    } | path_values(db, admin, "refund", admin.deliveries.list(status="FAILED").items[0])
    for _, response in read_api(api, values):
        # Under every tenant, a name means one of the endpoints that all tenants share.
        allowed = (200, 400, 404) if "tenant=%2A" in response.url else (200,)
        if response.status_code not in allowed:
            yield response


def refused_pages(api):
    session = Visitor(api.url).sign_in(ADMIN_TOKEN).http
    starts = ("/", "/ui?tenant=acme", "/ui?tenant=*", "/ui/search?q=order.paid")
    starts += tuple(f"/ui/search?q={one}" for one in ("0", "refund", "held", "stray", "malformed"))
    pages = list(read_pages(session, *(api.url + path for path in starts)))
    yield from (page for page in pages if not page.ok)
    for part in (
        "/edit",
        "/payload",
        "/ui/deliveries/",
        "/ui/events/",
        "/ui/replay",
        "status=FAILED",
    ):
        assert any(part in page.url for page in pages), f"no link led to {part}"
