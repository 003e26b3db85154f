"""Filters are applied when routing, and slow ones hold up no other event."""

import threading
from concurrent.futures import ThreadPoolExecutor

from outbox.dispatch import router
from outbox.dispatch.dispatcher import Dispatcher
from outbox.dispatch.partitions import Partition
from outbox.endpoints.filters import OverBudget
from outbox.store.monitoring.workers import Capacity
from tests.support.dispatching import RecordingPublisher, event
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


def test_an_event_with_slow_filters_keeps_its_place_while_others_go_on(
    db, store, settings, admin, outbox, add_endpoint, monkeypatch
):
    judge, may_answer, publisher = router.passed_over, threading.Event(), RecordingPublisher()

    def slow_for_the_first(body, endpoints, budget=None):
        if b"slow" in body and (budget or not may_answer.wait(60)):
            raise OverBudget
        return judge(body, endpoints)

    monkeypatch.setattr(router, "passed_over", slow_for_the_first)
    add_endpoint(filter={"wanted": True})
    outbox.publish("a", {"wanted": True, "slow": 1}, event_id="slow", ordering_key="k")
    outbox.publish("a", {"wanted": True}, event_id="behind", ordering_key="k")
    admin.for_tenant("acme").endpoints.add("hook", "http://127.0.0.1:9/", keys="#")
    outbox.publish("a", event_id="other", tenant="acme")
    poller = Dispatcher(store, settings, publisher, lambda: Capacity(10), Partition())
    with ThreadPoolExecutor() as threads:
        threads.submit(poller.run)
        try:
            wait_for(lambda: publisher.sent)
            assert db.outbox_deliveries.distinct("eventId") == ["other"]
            may_answer.set()
            wait_for(
                lambda: db.outbox_deliveries.count_documents({}) == 3 == len(publisher.sent) + 1
            )
        finally:
            poller.close()
    assert [claim.event_id for claim in publisher.sent] == ["other", "slow"]
