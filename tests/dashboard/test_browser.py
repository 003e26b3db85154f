"""Headless Chromium against `outbox serve`, a worker and beat."""

from playwright.sync_api import expect
from standardwebhooks import Webhook

from outbox.local.ports import free_port, is_listening
from tests.web.server import ADMIN_TOKEN

CUT_OFF = """[...document.querySelectorAll(".name > a, .scroll, .card")]
    .filter((one) => one.scrollWidth > one.clientWidth + 1
        || one.getBoundingClientRect().right > 360)
    .map((one) => one.className)"""
SCRIPT = "</pre><script>document.title = 'ran'</script><img src=x onerror=alert(1)>"
PAYLOAD = f'{{"note":"{SCRIPT}","amount":12345678901234567890123,"price":1.10}}'


def sign_in(page, url):
    page.goto(url)
    page.get_by_label("API token").fill(ADMIN_TOKEN)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()


def test_a_failed_event_is_found_read_replayed_and_delivered(page, stack, admin, receiver):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    server = stack.run("outbox", "serve", "--port", port, OUTBOX_API_TOKEN=ADMIN_TOKEN)
    stack.worker(OUTBOX_MAX_ATTEMPTS=2)
    stack.beat()
    server.wait_until(lambda: is_listening(port), "listen")
    complaints, fetched = [], []
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: fetched.append(request.url))

    sign_in(page, url)
    page.get_by_role("link", name="Add an endpoint").click()
    page.get_by_label("Name", exact=True).fill("billing")
    page.get_by_label("URL", exact=True).fill(receiver.url("/billing"))
    page.get_by_label("Routing keys").fill("order.*")
    page.get_by_role("button", name="Add the endpoint").click()
    secret = page.locator("#secret").inner_text()

    receiver.respond = lambda request: (500, {}, f"the ledger is locked {SCRIPT}")
    admin.events.publish("order.paid", PAYLOAD, event_id="evt_1")
    page.get_by_role("searchbox").fill("evt_1")
    page.keyboard.press("Enter")
    story = page.get_by_role("article", name="Delivery to billing")
    expect(story).to_contain_text("Given up after 2 failed attempts")
    expect(story.locator("pre")).to_have_text([f"the ledger is locked {SCRIPT}"] * 2)
    expect(story).to_contain_text("HTTP 500")
    expect(page.locator("#payload")).to_have_text(
        f'{{ "note": "{SCRIPT}", "amount": 12345678901234567890123, "price": 1.10 }}'
    )
    assert page.locator("main script, main img").count() == 0
    assert page.title() == "evt_1 · Outbox"

    receiver.respond = lambda request: 200
    story.get_by_role("button", name="Replay").click()
    expect(page.locator("#heading .badge")).to_have_text("Delivered")
    expect(story).to_contain_text("HTTP 200")

    *_, delivered = sent = receiver.requests
    assert [request.webhook_id for request in sent] == ["evt_1"] * 3
    assert delivered.body == PAYLOAD.encode()
    Webhook(secret).verify(delivered.body, dict(delivered.headers))
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".badge", has_text="Leader")).to_have_text("Leader")
    assert complaints == []
    assert all(one.startswith(url) for one in fetched)
    assert secret not in server.log + "".join(fetched) + str(page.context.cookies())
    assert ADMIN_TOKEN not in server.log


def test_selecting_and_confirming_work_on_a_phone(page, site, admin, receiver, drain):
    name = "a" * 128
    admin.endpoints.add(name, receiver.url("/" + "b" * 300), keys="#")
    receiver.respond = lambda request: (500, {}, "c" * 1000)
    for letter in "de":
        admin.events.publish("f" * 255, "g" * 2000, event_id=letter * 255, ordering_key="h" * 255)
    drain()
    ref = admin.events.get("d" * 255).ref
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, site)
    endpoint = f"endpoints/default/{name}"
    for path in ("", "endpoints", endpoint, f"events/{ref}", "events", "deliveries"):
        page.goto(f"{site}/ui/{path}".removesuffix("/"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert page.evaluate(CUT_OFF) == [], path

    expect(page.get_by_role("button", name="Replay selected")).to_be_disabled()
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Replay 2 selected").click()
    expect(page.get_by_text("Queued to be sent again: 2.")).to_be_visible()

    page.goto(f"{site}/ui/{endpoint}")
    page.get_by_role("button", name="Delete…").click()
    # A click where Pause is, and any number of tabs, must not reach the page behind the dialog.
    pause = page.locator("button", has_text="Pause")
    pause.click(force=True)
    for _ in range(6):
        page.keyboard.press("Tab")
        assert page.evaluate("!document.activeElement.matches('body :not(dialog, dialog *)')")
    page.get_by_role("dialog").get_by_role("button", name="Back").click()
    page.get_by_role("button", name="Delete…").click()
    assert admin.endpoints.get(name).state == "active"
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No endpoints yet")).to_be_visible()


def test_the_administrators_pages_work_on_a_phone_and_by_keyboard(
    page, site, admin, receiver, drain
):
    def go_to(target):
        for _ in range(60):
            if target.evaluate("one => one === document.activeElement"):
                return
            page.keyboard.press("Tab")
        raise AssertionError(f"the keyboard does not reach {target}")

    def press(role, name):
        go_to(page.get_by_role(role, name=name, exact=True))
        page.keyboard.press("Enter")

    def fill(label, text):
        go_to(page.get_by_label(label, exact=True))
        page.keyboard.type(text)

    def see(text):
        expect(page.get_by_text(text).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url
        assert page.evaluate(CUT_OFF) == [], page.url

    tenant = admin.for_tenant("t" * 64)
    tenant.endpoints.add("billing", receiver.url(), keys="#")
    receiver.respond = lambda request: 422
    for name in ("a" * 200, "b"):
        tenant.events.publish("order.paid", {}, event_id=name)
    drain()
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, site)
    page.goto(f"{site}/ui/tokens?tenant={tenant.tenant}")
    fill("Name", "n" * 100)
    press("button", "Create the token")
    see("This is the new token")
    token = page.locator("#secret").inner_text()
    page.reload()
    page.go_back()
    page.go_forward()
    expect(page.locator("#secret")).to_have_text(token)
    assert len(tenant.tokens.list().items) == 1
    press("button", "Revoke…")
    press("button", "Revoke")
    see("It is revoked")

    press("link", "Portal links")
    see("There is no portal link yet")
    press("button", "Create the link")
    see("This is the new portal link")
    press("link", "Limits")
    fill("Endpoints", "5\n")
    see("The changes are saved")
    press("link", "Event types")
    fill("Routing key", "k" * 200 + "\n")
    see("The event type is saved")
    press("link", "Audit log")
    see("tenant.limits_set")

    page.goto(f"{site}/ui/search?q={'a' * 200}")
    press("button", "Erase the payload…")
    press("button", "Erase the payload")
    see("The payload is erased")
    page.goto(f"{site}/ui/events?status=FAILED")
    press("link", "Discard all that match…")
    see("2 failed events")
    press("button", "Discard them")
    see("Discarded: 2.")


def test_a_phone_has_room_for_the_filters_and_the_menu(page, site, acme):
    page.set_viewport_size({"width": 375, "height": 700})
    overflows = "one => one.scrollWidth > one.clientWidth"
    page.goto(acme.tokens.create_portal_link(base_url=site).url)
    page.get_by_role("link", name="Deliveries", exact=True).click()
    assert not page.locator(".period").evaluate(overflows)
    sign_in(page, site)
    assert not page.locator(".bar nav").evaluate(overflows)


def test_a_live_page_keeps_the_focus_the_selection_and_the_scroll(
    page, site, admin, db, receiver, drain
):
    admin.endpoints.add("billing", receiver.url(), keys="#")
    receiver.respond = lambda request: (500, {}, "line\n" * 100)
    admin.events.publish("order.paid", event_id="evt_1")
    drain(retries=5)
    sign_in(page, site)
    page.goto(f"{site}/ui/search?q=evt_1")
    response = page.locator(".timeline pre").last
    response.evaluate("one => { one.scrollTop = 200; getSelection().selectAllChildren(one) }")
    state = "one => [one.scrollTop, String(getSelection()), document.activeElement.textContent]"
    page.get_by_role("link", name="billing").evaluate("one => one.focus()")
    before = response.evaluate(state)
    assert (before[0], before[1].count("line"), before[2]) == (200, 100, "billing")

    admin.deliveries.replay(admin.deliveries.list().items[0].id)
    drain(retries=5)
    expect(page.locator(".timeline pre")).to_have_count(2)
    assert response.evaluate(state) == before

    page.get_by_role("link", name="billing").click()
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#note")).to_contain_text("is paused")
    admin.endpoints.resume("billing")
    expect(page.locator("#note")).to_have_count(0)
    page.get_by_label("Key patterns").fill("order*")
    page.get_by_role("button", name="Bind").click()
    expect(page.get_by_label("Key patterns")).to_be_focused()
    db.outbox_endpoints.update_one({}, {"$set": {"state": "disabled"}})
    expect(page.locator(".heading .badge")).to_have_text("Disabled")
    expect(page.get_by_label("Key patterns")).to_have_value("order*")

    page.goto(f"{site}/ui/events?since=2024-01-01T10:00:30.250Z&until=2999-01-01T12:00%2B02:00")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**since=2024-01-01T10%3A00%3A30.25*&until=2999-01-01T10%3A00")

    page.goto(f"{site}/ui/endpoints/new")
    page.get_by_label("Name", exact=True).fill("other")
    page.get_by_label("URL", exact=True).fill(receiver.url())
    page.get_by_label("Routing keys").fill("#")
    page.get_by_label("Concurrency").evaluate("one => one.value = 0")
    page.get_by_role("button", name="Add the endpoint").click()
    expect(page.get_by_label("Concurrency")).to_be_focused()
