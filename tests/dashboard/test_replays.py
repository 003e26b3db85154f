from datetime import UTC, datetime, timedelta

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


def test_a_second_tab_does_not_repeat_a_replay_that_failed_again(operator, failed, receiver, drain):
    receiver.respond = lambda request: 500
    event, question = operator.find("a"), operator.open("/ui/replay?status=FAILED")
    question.press("Replay them")
    drain()
    assert "Nothing was changed." in question.press("Replay them").text
    assert "has been sent again" in event.press("Replay", 409).text


def test_a_period_finds_failures_by_when_they_failed(operator, admin, store, receiver, drain):
    admin.endpoints.add("billing", receiver.url(), keys="#")
    receiver.respond = lambda request: 500
    for name in ("early", "last-night"):
        admin.events.publish("order.paid", event_id=name)
    drain()
    since = (store.clock.now() + timedelta(milliseconds=1)).isoformat()
    admin.events.replay("last-night")
    drain()

    everything = operator.open("/ui/deliveries", since=since)
    assert "Event received from (UTC)" in everything.text
    assert everything.texts("td.name a") == []
    assert operator.open("/ui/deliveries", status="FAILED", until=since).texts("td.name a") == [
        "early"
    ]
    listing = everything.follow("Failed")
    assert "Failed from (UTC)" in listing.text
    assert listing.texts("td.name a") == ["last-night"]
    question = listing.follow("Replay all failed…")
    assert question.texts("dd")[0] == "1 failed delivery"
    question.press("Replay them")
    receiver.respond = lambda request: 200
    assert drain().succeeded == ("last-night",)


def test_routing_again_says_so_when_nothing_matches(operator, admin, receiver, drain):
    for key in ("wanted", "other"):
        admin.events.publish(key, event_id=f"evt_{key}")
    drain()
    admin.endpoints.add("billing", receiver.url(), keys="wanted")
    (note,) = operator.find("evt_other").press("Route again").texts("#note.warn")
    assert note.startswith("Nothing was changed. Skipped: 1, which no binding matches")
    question = operator.open("/ui/replay?status=UNROUTED")
    assert question.texts("dd")[:2] == ["1 unrouted event", "1 that no binding matches yet"]
    assert "routed again: 1. Skipped: 1" in question.press("Route them again").text


def test_an_event_that_failed_at_one_endpoint_is_listed_as_failed(operator, admin, receiver, drain):
    admin.endpoints.add("refuses", receiver.url(), keys="#", retry_schedule=[])
    admin.endpoints.add("retries", receiver.url(), keys="#")
    receiver.respond = lambda request: 500
    admin.events.publish("order.paid", event_id="a")
    drain(retries=5)
    assert operator.open("/ui/events", status="FAILED", routing_key="x").texts("td.name a") == []
    listing = operator.open("/ui/events", status="FAILED")
    assert listing.texts("td .badge") == ["Under way", "Partly failed"]
    assert "sent again: 1." in listing.press("Replay selected", selected=boxes(listing, "a")).text


def test_a_note_is_left_out_once_the_endpoint_contradicts_it(operator, admin, failed):
    admin.endpoints.pause("billing")
    action, fields = operator.open("/ui/endpoints/default/billing").form("Resume")
    operator.post(action, fields, 303, allow_redirects=False)
    admin.endpoints.pause("billing")
    page = operator.open("/ui/endpoints/default/billing")
    assert page.texts("#note") == []
    assert "is resumed" in page.press("Resume").texts("#note")[0]
