"""Takes the pictures in docs/images, with sample data. Pytest runs it only when it is named."""

import math
from datetime import timedelta

from outbox.leader import Election
from outbox.store.monitoring.series import point_key
from outbox.store.monitoring.workers import WorkerRow
from tests.dashboard.test_browser import sign_in
from tests.support.stack import ROOT

WORKER = "celery@worker-1:4711"
ANSWERS = {
    "/hooks/ledger": (422, {}, "no account for currency CHF"),
    "/hooks/warehouse": (502, {}, "upstream timed out"),
    "/hooks/legacy-crm": 410,
}
REFUND = {
    "type": "payment.refunded",
    "order": {"id": 48441, "total": 37.9, "currency": "CHF", "items": [{"sku": "TEA-0042"}]},
    "live": True,
}


def test_the_dashboard(browser, site, admin, db, store, settings, receiver, drain):
    receiver.respond = lambda request: ANSWERS.get(request.path, (200, {}, '{"received":true}'))
    for name in ("billing", "ledger"):
        admin.endpoints.add(name, receiver.url(f"/hooks/{name}"), keys="payment.*")
    for name in ("warehouse", "legacy-crm", "search-index"):
        admin.endpoints.add(name, receiver.url(f"/hooks/{name}"), keys="order.*")
    admin.endpoints.pause("search-index")
    for event_id in (
        "evt_5f8eec2c0aff",
        "evt_a2fd39d96159",
        "evt_e2f416a79f78",
        "evt_7c41d09be25a",
    ):
        admin.events.publish("payment.refunded", REFUND, event_id=event_id)
    drain()
    for key in ("order.paid", "order.shipped", "cart.abandoned"):
        admin.events.publish(key)
    drain(retries=5)

    now = store.clock.now()
    db.outbox_series.delete_many({})
    db.outbox_series.insert_many(
        point_key("*", now - timedelta(minutes=59 - minute)) | _sample(minute)
        for minute in range(60)
    )
    store.workers.heartbeat(
        WorkerRow(name=WORKER, slots=100, seen_at=now), now + timedelta(hours=1)
    )
    with (
        _window(browser) as window,
        Election(store.leases, settings.lease_name("poll"), node=WORKER).hold(),
    ):
        sign_in(page := window.new_page(), site)
        for pulse in ("tick", "poll", "recover"):
            store.workers.note_pulse(pulse, WORKER, store.clock.now())
        for name, path in (("dashboard", "/"), ("dashboard-event", f"/ui/search?q={event_id}")):
            page.goto(site + path)
            page.screenshot(path=ROOT / f"docs/images/{name}.png", full_page=True)


def test_the_portal(browser, serve, admin, receiver, drain):
    site = serve(portal_name="Paperwork", portal_color="#0f766e").url
    admin.event_types.put("invoice.paid", "An invoice was paid in full.", {"invoice": "in_1"})
    admin.event_types.put("invoice.overdue", "An invoice passed its due date.", {"invoice": "in_1"})
    acme = admin.for_tenant("acme")
    acme.endpoints.add(
        "ledger",
        receiver.url("/hooks/ledger"),
        keys=["invoice.paid", "invoice.overdue"],
        portal=True,
        description="Books payments in our accounting system",
    )
    for event_id, answer in (
        ("evt_ea7b5bf55eb5", 200),
        ("evt_035efa259b08", 200),
        ("evt_97b750923ceb", ANSWERS["/hooks/ledger"]),
        ("evt_fee294763116", 200),
        ("evt_6b2eb2a761ab", 200),
    ):
        receiver.respond = lambda request, answer=answer: answer
        acme.events.publish("invoice.paid", {"invoice": "in_1"}, event_id=event_id)
        drain()

    with _window(browser) as window:
        page = window.new_page()
        page.goto(acme.tokens.create_portal_link(base_url=site).url)
        page.get_by_role("link", name="ledger").first.click()
        page.get_by_text("Latest deliveries").wait_for()
        page.screenshot(path=ROOT / "docs/images/portal.png", full_page=True)


def _window(browser):
    return browser.new_context(viewport={"width": 1280, "height": 600}, device_scale_factor=1.5)


def _sample(minute):
    """An hour in which a receiver fails for ten minutes, and its backlog is then sent."""

    def bump(at, width):
        return math.exp(-(((minute - at) / width) ** 2))

    usual = 1400 + 90 * math.sin(minute * 1.7) + 120 * math.sin(minute / 9)
    return {
        "succeeded": round(usual - 450 * bump(37, 4) + 1000 * bump(46, 4)),
        "failed": round(140 * bump(37, 4)) + minute % 3,
        "backlog": round(30 + 2700 * bump(41, 4)),
        "oldestDueAge": 1 + 94 * bump(41, 4),
    }
