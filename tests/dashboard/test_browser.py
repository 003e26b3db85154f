"""Headless Chromium against `outbox serve`, a worker and beat."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from standardwebhooks import Webhook

from outbox.local.ports import free_port, is_listening
from tests.web.server import ADMIN_TOKEN

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 90_000
SCRIPT = "</pre><script>document.title = 'ran'</script><img src=x onerror=alert(1)>"
PAYLOAD = f'{{"note":"{SCRIPT}","amount":12345678901234567890123,"price":1.10}}'


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("there is no Chromium on PATH: install it, as with `apt-get install chromium`")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE)
        yield context.new_page()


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
    page.get_by_label("URL").fill(receiver.url("/billing"))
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

    expect(page.get_by_role("button", name="Replay selected")).to_be_disabled()
    page.get_by_label("Select all").check()
    page.get_by_role("button", name="Replay 2 selected").click()
    expect(page.get_by_text("Queued to be sent again: 2.")).to_be_visible()

    page.goto(f"{site}/ui/{endpoint}")
    page.get_by_role("button", name="Delete…").click()
    assert admin.endpoints.list().items
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No endpoints yet")).to_be_visible()
