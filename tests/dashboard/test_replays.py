from datetime import UTC, datetime

import pytest

from outbox import NewEvent
from outbox.web.dashboard.pages import replays


@pytest.fixture
def failed(admin, receiver, drain):
    """Three events that failed at both endpoints, which have since recovered."""
    for name in ("billing", "ledger"):
        admin.endpoints.add(name, receiver.url(f"/{name}"), keys="order.*")
    for name in "abc":
        admin.events.publish("order.paid", event_id=name)
    receiver.respond = lambda request: 500
    drain()
    receiver.respond = lambda request: 200


def boxes(page, *labels):
    return [page.html.find("input", {"aria-label": f"Select {one}"})["value"] for one in labels]


def test_a_stale_page_never_repeats_what_was_delivered_since(operator, failed, drain):
    page = operator.find("a")
    assert "Queued to be sent again: 1." in page.press("Replay").text
    assert "Queued" not in operator.find("a").text
    assert drain().succeeded == ("a",)
    assert "has become DONE" in page.press("Replay", 409).text
    page.press("Replay all its failed deliveries")
    assert drain().succeeded == ("a",)
    page.press("Replay all its failed deliveries", 409)

    done = operator.find("a")
    done.press("Send again")
    assert drain().succeeded == ("a",)
    done.press("Send again", 409)
    assert drain().succeeded == ()


def test_the_selected_are_replayed_and_no_others(operator, failed, drain):
    events, deliveries = operator.open("/ui/events?status=FAILED"), operator.open("/ui/deliveries")
    assert "No events were selected" in events.press("Replay selected", 400).text
    answer = events.press("Replay selected", selected=boxes(events, "a"))
    assert answer.path == events.path
    assert drain().succeeded == ("a", "a")

    chosen = boxes(deliveries, "a to billing", "b to ledger")
    answer = deliveries.press("Replay selected", selected=[*chosen, "absent"])
    assert "Queued to be sent again: 1. Skipped: 2" in answer.text
    assert drain().succeeded == ("b",)


def test_all_that_match_are_replayed_after_a_count(operator, failed, receiver, drain, monkeypatch):
    question = operator.open("/ui/endpoints/default/ledger").follow("Replay all failed…")
    assert "3 failed deliveries" in question.text
    assert drain().succeeded == ()
    question.press("Replay them")
    drain()
    assert [request.path for request in receiver.requests[6:]] == ["/ledger"] * 3

    assert operator.open("/ui/replay?status=FAILED&until=2020-01-01").buttons == []
    operator.open("/ui/replay?status=FAILED&routing_key=order.paid", 400)
    operator.open("/ui/replay?status=DONE", 400)
    monkeypatch.setattr(replays, "BULK_SECONDS", 0)
    answer = operator.open("/ui/replay?status=FAILED").press("Replay them")
    assert "sent again: 3. Time ran out" in answer.text


def test_unrouted_events_are_routed_again_by_key(operator, admin, receiver, drain):
    for key in ("wanted", "other"):
        admin.events.publish(key, event_id=f"evt_{key}")
    drain()
    admin.endpoints.add("billing", receiver.url(), keys="#")
    listing = operator.open("/ui/events", status="UNROUTED", routing_key="wanted")
    listing.follow("Route all that match again…").press("Route them again")
    assert drain().succeeded == ("evt_wanted",)


def test_the_counts_are_true_and_the_red_one_can_be_cleared(operator, admin, receiver, drain):
    for name in ("billing", "gone"):
        admin.endpoints.add(name, receiver.url(), keys=["both", name])
    receiver.respond = lambda request: 500
    admin.events.publish_many(NewEvent("billing" if n else "both") for n in range(120))
    drain(breaker_threshold=1000)
    admin.events.publish("billing", event_id="skipped", not_before=datetime(2099, 1, 1, tzinfo=UTC))
    drain()
    operator.find("skipped").press("Cancel delivery")
    admin.endpoints.delete("gone")
    assert operator.open("/").texts(".tile.bad strong") == ["120"]

    question = operator.open("/ui/deliveries").follow("Replay all failed…")
    assert question.texts("dd")[:3] == [
        "120 failed deliveries",
        "1 whose endpoint is deleted",
        "Also send 1 that someone cancelled or skipped",
    ]
    assert "Queued to be sent again: 120." in question.press("Replay them").text
    receiver.respond = lambda request: 200
    assert len(drain().succeeded) == 120
    for path in ("/", "/ui/endpoints", "/ui/endpoints/default/billing"):
        assert not operator.open(path).html.select("a.bad"), path
    assert "Queued to be sent again: 1." in question.press("Replay them", cancelled="on").text

    # Each failure published a notice, to which nothing is bound.
    assert operator.open("/").texts(".tile strong")[-1] == "0"
    assert operator.open("/ui/events", status="UNROUTED").texts("td.name") == []
    assert len(operator.open("/ui/events", status="UNROUTED", notices=1).texts("td.name")) == 50
    assert "outbox." not in operator.open("/ui/events").text
