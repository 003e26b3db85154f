"""What the pages say about unwell workers and endpoints, and how one is found among many."""

from datetime import UTC, datetime, timedelta

import pytest

from outbox.leader import Election
from outbox.local.ports import free_port
from outbox.model.endpoint import REFUSING_AFTER
from outbox.ops.doctor import diagnose
from outbox.store.monitoring.workers import WorkerRow
from tests.dashboard.visitor import Visitor
from tests.web.server import ADMIN_TOKEN


def test_the_overview_names_sick_and_silent_workers_and_each_poller(operator, store, settings):
    now, hour = store.clock.now(), timedelta(hours=1)
    for name, problem, until in (
        ("well:1", None, now + hour),
        ("sick:1", "it has <another> secret key", now + hour),
        # The server has its own reading of the database's clock, which may be behind ours.
        ("cut-off:1", None, now - timedelta(minutes=1)),
    ):
        row = WorkerRow(name=name, slots=5, seen_at=now, problem=problem, pollers=3)
        store.workers.heartbeat(row, until)
    first, second = (
        Election(store.leases, settings.lease_name("poll"), node=node, slots=3)
        for node in ("well:1", "sick:1")
    )
    with first.hold(), second.hold():
        page = operator.open("/")
    alerts = " ".join(page.texts("[role=alert]"))
    for text in ("sick:1", "<another> secret key", "cut-off:1", "Nobody polls partition"):
        assert text in alerts
    assert page.texts("#workers .strong")[:2] == ["cut-off:1", "sick:1"]
    labels = [label.rstrip(" 123") for label in page.texts("#workers .badge")]
    assert labels == ["Silent", "Cannot work", "Partition", "Partition", "No leader"]


def test_an_endpoint_that_workers_cannot_serve_is_named(operator, admin, db, receiver):
    admin.endpoints.add("future", receiver.url(), keys="#")
    db.outbox_endpoints.update_one({}, {"$set": {"problem": "a carrier-pigeon is missing"}})
    assert [text for text in operator.open("/").texts("[role=alert]") if "future" in text]
    page = operator.open("/ui/endpoints").follow("future")
    assert page.texts(".heading .badge") == ["Unsupported"]
    assert "carrier-pigeon" in page.texts(".notice.bad")[0]


def test_the_failing_endpoint_among_sixty_is_found_in_two_steps(operator, admin, db, receiver):
    admin.for_tenant("t00").endpoints.add("hook-0", receiver.url())
    healthy = db.outbox_endpoints.find_one()
    db.outbox_endpoints.insert_many(
        healthy | {"_id": f"{n:024}", "tenant": f"t{n // 4:02}", "name": f"hook-{n % 4}"}
        for n in range(1, 60)
    )
    probe_at = datetime.now(UTC) + timedelta(hours=1)
    db.outbox_endpoints.update_one(
        {"tenant": "t14", "name": "hook-3"}, {"$set": {"failures": 20, "probeAt": probe_at}}
    )
    everyone = operator.open("/ui/endpoints")
    unwell = everyone.follow("Unwell")
    assert unwell.texts("td.name a, td[data-label=in]") == ["hook-3", "t14"]
    questions = unwell.follow("hook-3").texts("dialog h2")
    assert "Delete hook-3 of t14?" in questions
    assert all("of t14" in question for question in questions)
    assert operator.open("/").texts(".list .tag") == ["t14"]

    assert len(everyone.follow("More tenants…").texts(".list a.strong")) == 15
    assert operator.open("/ui/tenants", prefix="t14").follow("t14").path == "/?tenant=t14"
    found = operator.find("hook-3")
    assert len(found.texts("td.name a")) == 10
    assert len(found.follow("See all").texts("td.name a")) == 15


def test_a_standstill_names_the_broker_and_counts_what_is_not_yet_routed(serve, admin):
    broker = f"127.0.0.1:{free_port()}"
    site = serve(broker_url=f"redis://:hush@{broker}/0").url
    admin.events.publish("order.paid", event_id="evt_1")
    operator = Visitor(site).sign_in(ADMIN_TOKEN)
    overview = operator.open("/")
    assert overview.texts(".tile")[1] == "Backlog11 to route"
    for page in (overview, operator.find("evt_1")):
        assert f"{broker}/0 cannot be reached" in page.text
        assert "hush" not in page.response.text
    assert broker not in Visitor(site).sign_in(admin.tokens.create().token).open("/").text


@pytest.mark.parametrize(("retries", "cause"), [(0, "key_blocked"), (1, "key_retrying")])
def test_a_stuck_key_is_named_and_its_blocker_says_what_waits(
    operator, admin, store, settings, receiver, drain, retries, cause
):
    admin.endpoints.add("billing", receiver.url(), keys="#", block_on_failure=True)
    receiver.respond = lambda request: 422
    for name, key in (("first", "order-42"), ("b", "order-42"), ("c", "order-42"), ("d", "alone")):
        admin.events.publish("order.paid", event_id=name, ordering_key=key)
    drain(retries=retries)
    (finding,) = [one for one in diagnose(store, settings) if one.cause == cause]
    assert finding.message.endswith(": 'order-42' at billing.")
    overview = operator.open("/")
    assert finding.message in overview.text
    assert "Stuck key" not in operator.open("/", tenant="other").text
    blocker = overview.follow("order-42")
    assert blocker.follow("2 later events").texts("td.name a") == ["c", "b", "first"]

    receiver.respond = lambda request: 200
    blocker.press("Retry now" if retries else "Replay")
    drain()
    assert "stuck" not in operator.open("/").text.lower()


def test_a_failing_transform_is_not_blamed_on_the_receiver(
    operator, admin, store, settings, receiver, drain
):
    admin.endpoints.add("billing", receiver.url(), keys="#", transform="{{ 1 | divided_by: 0 }}")
    for number in range(REFUSING_AFTER):
        admin.events.publish("order.paid", event_id=f"evt_{number}")
    drain()
    endpoint = operator.open("/ui/endpoints/default/billing")
    assert "transform has failed" in endpoint.texts("[data-key=trouble]")[0]
    assert "transform failed on this event" in operator.find("evt_0").text
    causes = {one.cause for one in diagnose(store, settings)}
    assert causes & {"transform_failing", "endpoint_refusing"} == {"transform_failing"}
