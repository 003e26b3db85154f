"""Filters are applied when routing, and slow ones hold up no pass."""

import threading

from outbox.dispatch.context import Context
from outbox.dispatch.route_pass import route_pending

from outbox.dispatch import router
from outbox.endpoints.filters import OverBudget
from tests.support.dispatching import event
from tests.support.waiting import wait_for


def test_a_filtered_event_makes_no_delivery_and_names_the_filter(db, outbox, drain, add_endpoint):
    large = add_endpoint("large", filter={"total": {"$gte": 100}})
    outbox.publish("a", {"total": 5}, event_id="small")
    outbox.publish("a", {"total": 500}, event_id="large")
    assert drain().succeeded == ("large",)
    assert (event(db, "small")["status"], event(db, "small")["filteredBy"]) == (
        "UNROUTED",
        [large.id],
    )
    assert db.outbox_deliveries.count_documents({}) == 1


def test_an_event_with_slow_filters_is_judged_aside_and_keeps_its_place(
    db, store, settings, admin, outbox, leader, add_endpoint, monkeypatch
):
    judge, may_answer = router.passed_over, threading.Event()
    context = Context(store, leader.outlet, store.clock, settings, leader.state, is_shared=True)

    def slow_for_the_first(body, endpoints, budget=None):
        if b"slow" in body and (budget or not may_answer.wait(60)):
            raise OverBudget
        return judge(body, endpoints)

    def routed():
        route_pending(context)
        return [row["eventId"] for row in db.outbox_deliveries.find(sort=[("_id", 1)])]

    monkeypatch.setattr(router, "passed_over", slow_for_the_first)
    add_endpoint(filter={"wanted": True})
    outbox.publish("a", {"wanted": True, "slow": 1}, event_id="slow", ordering_key="k")
    outbox.publish("a", {"wanted": True}, event_id="behind", ordering_key="k")
    admin.for_tenant("acme").endpoints.add("hook", "http://127.0.0.1:9/", keys="#")
    outbox.publish("a", event_id="other", tenant="acme")
    assert wait_for(routed) == ["other"]
    result = route_pending(context)
    assert (result.events, result.more) == (0, False)
    may_answer.set()
    wait_for(lambda: len(routed()) == 3)
    assert db.outbox_deliveries.find_one({"headOf": {"$exists": True}})["eventId"] == "slow"
