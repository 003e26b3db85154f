"""Search, the lists, and what an event's page says."""

from datetime import UTC, datetime, timedelta

from bson import ObjectId

from outbox import NewEvent, handler
from tests.manage.history import START, fill


def test_any_id_or_key_leads_to_its_page(operator, admin, db, receiver, drain):
    acme = admin.for_tenant("acme")
    acme.endpoints.add("billing", receiver.url(), keys="#")
    acme.events.publish("order.paid", event_id="order.42/é", ordering_key="order-42")
    for one in (admin, acme):
        one.events.publish("billing", event_id="twice")
    drain()
    event, (delivery,) = acme.events.get("order.42/é"), acme.deliveries.list(event_id="order.42/é")
    task_id = f"order.42/é:{delivery.id[24:]}:{'0' * 24}"
    for text in (" order.42/é ", "acme:order%2E42%2F%C3%A9", task_id, event.ref):
        assert operator.find(text).path == f"/ui/events/{event.ref}"
    assert operator.find(delivery.id).path == f"/ui/deliveries/{delivery.id}"
    assert operator.find("order-42").path == "/ui/events?ordering_key=order-42"
    assert operator.find("order.paid").texts("td a.mono") == ["order.42/é"]
    assert operator.find("twice").texts("td a.mono") == ["twice", "twice"]
    assert operator.find("billing").texts("h2") == [
        "Endpoints with this name",
        "Events with this routing key",
    ]
    for text in ("order", '{"$ne": 1}', ".*", "x" * 3000, "\0", "a:", "%ff", "<b>", "_", "*:x"):
        page = operator.find(text)
        assert "Nothing has this id" in page.text
        assert not page.html.select("main b")


def test_lists_filter_and_page_without_a_gap(operator, admin, db):
    assert "No events yet" in operator.open("/ui/events").text
    assert "No deliveries yet" in operator.open("/ui/deliveries").text
    assert "There is no endpoint yet" in operator.open("/").text
    fill(admin, db, 400)
    until = START + timedelta(seconds=30)
    period = {"since": "2024-01-01T00:00", "until": until.isoformat(), "tenant": "acme"}
    wanted = {"status": "DONE", "tenant": "acme"}
    for listing, filters, stored in (
        ("events", {"routing_key": "common"}, {"routingKey": "common"}),
        ("deliveries", {}, {}),
    ):
        time = "outbox.receivedAt" if listing == "events" else "createdAt"
        rows = db[f"outbox_{listing}"].find(wanted | stored | {time: {"$lt": until}})
        page = operator.open(f"/ui/{listing}", **period, **filters).follow("Delivered")
        found = page.texts("td a.mono")
        while page.html.select("[rel=next]"):
            page = page.follow("Older →")
            found += page.texts("td a.mono")
        assert len(found) > 100
        assert found == [
            row["eventId"] for row in rows.sort("seq" if listing == "events" else "event", -1)
        ]

    for path, problem in (
        ("/ui/events?since=yesterday", "is not a time"),
        ("/ui/events?since=2030-01-01&until=2020-01-01", "swap them"),
        ("/ui/events?status=LOST", "is not one of"),
        ("/ui/deliveries?cursor=x", "cursor"),
        ("/ui/deliveries?endpoint=acme/absent", "no endpoint 'absent' in tenant 'acme'"),
        ("/ui/events/not-a-ref", "not the ref of an event"),
        ("/?period=1y", "1h, 6h, 24h, 48h"),
        ("/?tenant=no%20such", "not a valid name"),
    ):
        assert problem in operator.open(path, 400).texts("[role=alert]")[0]


def test_a_retry_and_the_event_behind_it_say_what_they_wait_for(operator, admin, receiver, drain):
    admin.endpoints.add("billing", receiver.url(), keys="#")
    receiver.respond = lambda request: (500, {}, "try later")
    for name in ("first", "second"):
        admin.events.publish("order.paid", event_id=name, ordering_key="order-42")
    assert "waits to be routed" in operator.find("first").text
    assert "No worker is running" in operator.find("first").text
    drain(retries=1)

    second = operator.find("second")
    assert "behind an earlier event with the ordering key “order-42”" in second.text
    assert "Ahead of it is first (retrying)" in second.text
    first = second.follow("first")
    (delivery,) = admin.deliveries.list(event_id="first")
    assert f"{delivery.due_at:%H:%M:%S} UTC" in first.texts(".verdict p")[0]
    assert first.texts(".timeline pre") == ["try later"]
    assert first.text.count("try later") == 1

    receiver.respond = lambda request: 200
    assert "No worker is running" in first.press("Retry now").text
    assert drain().succeeded == ("first", "second")


def test_held_scheduled_and_unrouted_events_offer_their_way_out(operator, admin, receiver, drain):
    admin.endpoints.add("billing", receiver.url(), keys="held")
    admin.endpoints.add("reminders", receiver.url(), keys="later")
    admin.endpoints.pause("billing")
    admin.events.publish("held", event_id="evt_held")
    admin.events.publish("later", event_id="evt_later", not_before=datetime(2099, 1, 2, tzinfo=UTC))
    admin.events.publish("coupon.used", event_id="evt_lost")
    drain()

    held, later, lost = map(operator.find, ("evt_held", "evt_later", "evt_lost"))
    assert "The endpoint is paused" in held.text
    assert held.press("Resume the endpoint").path == held.path
    assert "at 2099-01-02 00:00:00 UTC" in later.texts(".verdict p")[0]
    assert "It was cancelled" in later.press("Cancel delivery").text
    assert "No binding on the exchange “events” matched its routing key “coupon.used”" in lost.text
    form = lost.follow("Add an endpoint for it")
    form.press("Add the endpoint", name="coupons", url=receiver.url())
    lost.press("Route again")
    assert sorted(drain().succeeded) == ["evt_held", "evt_lost"]


def test_a_failure_that_blocks_its_key_can_be_skipped(operator, admin, receiver, drain):
    admin.endpoints.add("billing", receiver.url(), keys="#", block_on_failure=True)
    moved = (301, {"Location": "/new"}, "")
    receiver.respond = lambda request: moved if request.webhook_id == "first" else 200
    for name in ("first", "second"):
        admin.events.publish("order.paid", event_id=name, ordering_key="order-42")
    drain()
    first = operator.find("second").follow("first")
    assert "Later events with the ordering key “order-42” wait behind it" in first.text
    assert "Location: /new" in first.texts(".timeline p")[0]
    first.press("Skip it")
    assert drain().succeeded == ("second",)


def test_the_page_says_why_a_handler_passed_over_a_customers_event(operator, acme, drain):
    handler("ledger", keys="order.paid")(lambda event: None)
    acme.restricted().events.publish("order.paid", event_id="forged")
    drain()
    (why,) = operator.find("forged").texts("#filtered li")
    assert why.startswith("ledger")
    assert "a customer's token published this event" in why


def test_a_transactional_handler_is_repeated_only_on_a_second_yes(operator, admin, drain):
    @handler("ledger", keys=["#"], transactional=True)
    def book(event, session): ...

    admin.events.publish("order.paid", event_id="evt_1")
    drain()
    page = operator.find("evt_1")
    assert page.html.select("input[name=force][required]")
    page.press("Send again", 409)
    page.press("Send again", force="on")
    assert drain().succeeded == ("evt_1",)
    assert "Transactional handler" in page.follow("ledger").text


def test_odd_and_hostile_events_stay_text(operator, admin, db, receiver, drain):
    tag = "\"'><x-tag>"
    admin.endpoints.add("billing", receiver.url(), keys=["#", tag], headers={"X-Note": tag})
    receiver.respond = lambda request: (500, {}, tag)
    options = {"ordering_key": tag, "headers": {"X-Note": tag}, "content_type": "text/html"}
    admin.events.publish(tag, tag, event_id=tag, **options)
    admin.events.publish("label", b"\0\xff<x-tag>", event_id="binary")
    db.outbox_events.insert_many(
        [
            {"_id": {"shop": 1}, "routing_key": tag, "tenant": tag},
            {"_id": ObjectId(), "eventId": {"a": tag}, "routingKey": 5, "headers": 5},
        ]
    )
    drain()

    lists = [operator.open(path) for path in ("/", "/ui/events", "/ui/deliveries")]
    lists += [operator.open("/ui/endpoints/default/billing" + end) for end in ("", "/edit")]
    events = [operator.open(link["href"]) for link in lists[1].html.select("td a.mono")]
    assert sum("Publish a mended event" in page.text for page in events) == 2
    for page in (*lists, *events):
        assert not page.html.select("x-tag"), page.path
        for field in page.html.select("input:not([type=hidden]), select, textarea"):
            label = page.html.select_one(f"label[for='{field.get('id')}']")
            assert label or field.get("aria-label") or field.find_parent("label"), field
    hostile = operator.find(tag)
    assert hostile.texts("h1, #payload, .timeline pre") == [tag] * 3
    download = hostile.follow("Download").response
    assert download.text == tag
    assert download.headers["content-type"] == "application/octet-stream"
    assert download.headers["content-disposition"].startswith("attachment")
    assert operator.find("binary").follow("Download").response.content == b"\0\xff<x-tag>"


def test_many_deliveries_and_attempts_are_paged(operator, admin, db, receiver, drain):
    for number in range(21):
        admin.endpoints.add(f"hook-{number}", receiver.url(f"/{number}"), keys="#")
    receiver.respond = lambda request: 500 if request.path == "/0" else 200
    admin.events.publish("order.paid", event_id="evt_1")
    drain()
    (failed,) = admin.deliveries.list(status="FAILED")
    more = ({"_id": f"{failed.id}-{n:08d}", "outcome": "interrupted"} for n in range(2, 53))
    db.outbox_attempts.insert_many(more)

    first = operator.find("evt_1")
    names = first.texts("article > header h2") + first.follow("More deliveries →").texts(
        "article > header h2"
    )
    assert sorted(names) == sorted(f"hook-{number}" for number in range(21))
    story = first.follow("Failed")
    assert story.texts("article > header h2") == ["hook-0"]
    oldest = story.follow("Earlier attempts").follow("Earlier attempts")
    assert oldest.texts(".timeline strong") == ["Interrupted", "HTTP 500"]


def test_the_blocker_is_named_however_long_its_line_and_whatever_the_health(
    operator, admin, db, receiver, drain
):
    admin.endpoints.add("billing", receiver.url(), keys="#", block_on_failure=True)
    receiver.respond = lambda request: 500
    admin.events.publish_many(NewEvent("a", event_id=f"e{n}", ordering_key="k") for n in range(260))
    drain()
    db.outbox_endpoints.update_one({}, {"$set": {"failures": 20, "probeAt": datetime.now(UTC)}})
    for page in map(operator.find, ("e1", "e259")):
        assert "Ahead of it is e0 (failed)" in page.text
        assert page.texts("article .badge") == ["In line"]
        assert "probe" not in page.text


def test_filters_and_pages_behave_as_a_user_expects(operator, admin, db):
    fill(admin, db, 200)
    first = operator.open("/ui/events", routing_key=" common ", since="2024-01-01T00:00:01Z")
    assert first.html.select_one("[name=since]")["value"] == "2024-01-01T00:00:01"
    second = first.follow("Older →")
    third = second.follow("Older →")
    assert len(third.texts("td a.mono")) == 50
    for back, page in ((third.follow("← Newer"), second), (third.follow("Newest"), first)):
        assert back.texts("td a.mono") == page.texts("td a.mono")
    assert third.follow("← Newer").follow("← Newer").path == first.path

    several = operator.open("/ui/deliveries", 400, endpoint="main")
    assert "acme/main, default/main, tiny/main" in several.text
    for tenant in ("default", "tiny"):
        admin.for_tenant(tenant).endpoints.delete("main")
    found = operator.open("/ui/deliveries", endpoint=" main ")
    assert set(found.texts("td[data-label=in]")) == {"acme"}


def test_a_payload_is_readable_and_its_download_is_named_after_the_event(operator, admin):
    latin = "text/plain; charset=ISO-8859-1"
    for event_id, body, content_type, shown, name in (
        (
            "evt/1é",
            b'{"a":"Gr\\u00f6\\u00dfe"}',
            "application/json",
            '{ "a": "Größe" }',
            "evt_1_.json",
        ),
        ("latin", "Größe".encode("latin-1"), latin, "Größe", "latin.txt"),
        ("wide", "Größe".encode("utf-16"), 'text/plain;charset="utf-16"', "Größe", "wide.txt"),
        ("odd", b"plain", "text/plain; charset=unheard-of", "plain", "odd.txt"),
        ("cut", b"plain", "text/plain; charset*", "plain", "cut.txt"),
        ("host", b"plain-", "text/plain; charset=punycode", "plain-", "host.txt"),
    ):
        admin.events.publish("a", body, event_id=event_id, content_type=content_type)
        page = operator.find(event_id)
        download = page.follow("Download").response
        assert (page.texts("#payload"), download.content) == ([shown], body)
        assert download.headers["content-disposition"] == f'attachment; filename="{name}"'


def test_a_shared_endpoint_is_not_taken_for_a_tenants_own_of_that_name(operator, admin, receiver):
    admin.for_tenant("*").endpoints.add("audit", receiver.url())
    operator.open("/ui/deliveries", endpoint="*/audit", tenant="bank")
    admin.for_tenant("bank").endpoints.add("audit", receiver.url())
    page = operator.open("/ui/deliveries", 400, endpoint="*/audit", tenant="bank")
    assert "its own endpoint" in page.text
