"""Behind a real nginx with TLS: the portal in an iframe on another site, and a missing token."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from html import escape

import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook

from outbox.local.binaries import Program, locate
from outbox.local.ports import free_port, is_listening
from tests.support.stack import ROOT
from tests.support.wire import local_tls

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp;
    fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    ssl_certificate server.pem; ssl_certificate_key server.pem;
    server { listen 127.0.0.1:PORT ssl; server_name shop.test stranger.test; root .; }
    server { listen 127.0.0.1:PORT ssl; server_name hooks.vendor.test; LOCATION }
}
"""


@pytest.fixture
def proxy(stack):
    """Start nginx with a `location` block, by default the one that the guide gives."""

    def start(port, upstream, location=None):
        guide = (ROOT / "docs/guides/portal.md").read_text()
        location = location or re.search(r"```nginx\n(.*?)```", guide, re.DOTALL)[1]
        config = NGINX.replace("PORT", str(port))
        config = config.replace("LOCATION", location.replace("http://127.0.0.1:8000", upstream))
        # As root, nginx looks up the group "nobody", which Debian does not have.
        (stack.folder / "nginx.conf").write_text("user root;" * (os.geteuid() == 0) + config)
        local_tls(stack.folder, "hooks.vendor.test")
        # Fetching nginx runs an event loop, and Playwright has one running on this thread.
        with ThreadPoolExecutor(1) as thread:
            program = thread.submit(locate, Program("nginx", "nginx", ">=1.24")).result()
        nginx = stack.run(program, "-p", stack.folder, "-c", "nginx.conf", "-e", "stderr")
        nginx.wait_until(lambda: is_listening(port), "listen")

    return start


def test_a_customer_subscribes_receives_finds_a_failure_and_replays_it(
    page, serve, proxy, stack, acme, receiver, drain
):
    port = free_port()
    api = serve(
        public_url=f"https://hooks.vendor.test:{port}/webhooks",
        portal_origins=f"https://shop.test:{port}",
        portal_name="Shop",
        portal_color="#0f766e",
    )
    proxy(port, api.url)
    link = api.post("portal-links?tenant=acme", json={}).json()
    frame = f'<iframe src="{escape(link["url"])}" width="1000" height="700"></iframe>'
    (stack.folder / "index.html").write_text(f'<link rel="icon" href="data:,">{frame}')
    complaints = []
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", complaints.append)

    page.goto(f"https://shop.test:{port}/")
    portal = page.frame_locator("iframe")
    add = portal.get_by_role("link", name="Add an endpoint")
    expect(add).to_have_css("background-color", "rgb(15, 118, 110)")
    assert page.frames[1].url == f"https://hooks.vendor.test:{port}/webhooks/portal/acme/"
    add.click()
    portal.get_by_label("URL").fill(receiver.url("/orders"))
    portal.get_by_label("Name", exact=True).fill("orders")
    portal.get_by_role("checkbox", name="order.paid").check()
    portal.get_by_role("button", name="Add the endpoint").click()
    secret = portal.locator("#secret").inner_text()
    portal.get_by_role("link", name="Go to the endpoint").click()
    expect(portal.get_by_text("Nothing sent yet")).to_be_visible()

    receiver.respond = lambda request: 200 if b"1" in request.body else (500, {}, "locked")
    for number in (1, 2):
        acme.events.publish("order.paid", {"order": number}, event_id=f"evt_{number}")
    drain()
    expect(portal.get_by_role("row", name="evt_1")).to_contain_text("Delivered")
    portal.get_by_role("link", name="See why").click()
    # In a frame a click does not wait for the next page, and this page has two such links.
    expect(portal.get_by_role("row", name="evt_1")).to_have_count(0)
    portal.get_by_role("link", name="order.paid").click()
    expect(portal.locator(".timeline pre")).to_have_text("locked")
    receiver.respond = lambda request: 200
    portal.get_by_role("button", name="Replay").click()
    expect(portal.get_by_text("Queued to be sent again: 1.")).to_be_visible()
    drain()
    expect(portal.locator(".history .badge")).to_have_text("Delivered")
    with page.expect_download() as download:
        portal.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "evt_2.json"
    assert download.value.path().read_text() == '{"order":2}'

    bodies = [Webhook(secret).verify(one.body, dict(one.headers)) for one in receiver.requests]
    assert sorted(body["order"] for body in bodies) == [1, 2, 2]
    assert complaints == []
    cookies = page.context.cookies()
    assert {(one["partitionKey"], one["path"], one["httpOnly"]) for one in cookies} == {
        ("https://shop.test", "/webhooks/portal/acme", True)
    }

    with page.expect_console_message(lambda line: "frame-ancestors" in line.text):
        page.goto(f"https://stranger.test:{port}/")
    assert portal.get_by_role("heading", name="Endpoints").count() == 0
