"""The customer portal, as a browser without scripts uses it."""

import re
import socket
import threading
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
import uvicorn
from standardwebhooks import Webhook
from starlette.applications import Starlette
from starlette.routing import Mount

from outbox import handler
from outbox.local.ports import free_port
from outbox.web import create_app
from outbox.web.dashboard.portal.routes import ACTIONS, PAGES
from outbox.web.dashboard.portal.theme import text_color_on
from tests.dashboard.visitor import Visitor
from tests.manage.helpers import staffs_name
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN

ANY = {"tenant": "acme", "name": "shop", "id": "x", "ref": "0" * 24}
OPERATORS_WORDS = re.compile(
    r"exchange|binding|bound|worker|routing|tenant|leader|outbox(?!-)", re.I
)


def enter(site, tenant, visitor=None, prefix="", **options):
    token = tenant.tokens.create_portal_link(base_url=site + prefix, **options).token
    return (visitor or Visitor(site)).open(f"{prefix}/portal", token=token)


def crawl(first):
    """Open every page that links lead to, without combining filters."""
    paths, pages = [first.path], []
    for path in paths:
        pages.append(first.visitor.open(path))
        links = {link["href"] for link in pages[-1].html.select("a[href^='/']:not(.download)")}
        paths += sorted(link for link in links - {*paths} if link.count("=") < 2)
    return pages


def test_a_customer_subscribes_tests_and_replays_in_their_own_words(
    serve, acme, admin, receiver, drain
):
    @handler("ledger", keys=["#"], tenant="*")
    @handler("own-ledger", keys=["#"], tenant="acme")
    def book(event): ...

    home = enter(serve(portal_name="Shop & Co").url, acme)
    assert (home.path, home.texts("title")) == ("/portal/acme/", ["Endpoints · Shop & Co webhooks"])
    form = home.follow("Add an endpoint")
    assert form.texts(".choice code") == ["order.paid", "order.shipped", "refund.issued"]
    assert "An order left <b>the</b> warehouse." in form.text
    assert form.texts(".choice pre")[0] == '{ "order": "A-1", "total": 1990 }'
    added = form.press("Add the endpoint", url=receiver.url(), keys=["order.paid"])
    (secret,) = added.texts("#secret")
    endpoint = added.follow("Go to the endpoint")
    assert endpoint.press("Reveal").texts("#secret") == [secret]
    assert secret not in endpoint.response.text

    endpoint.press("Send a test", event_type="order.shipped")
    drain()
    (test,) = receiver.requests
    assert Webhook(secret).verify(test.body, dict(test.headers)) == {"order": "A-1"}
    marks = [test.headers[name] for name in ("content-type", "outbox-routing-key", "outbox-test")]
    assert marks == ["application/json", "order.shipped", "true"]

    receiver.respond = lambda request: (500, {}, "the ledger is locked")
    for key in ("order.paid", "order.shipped", "audit.internal"):
        acme.events.publish(key, {"of": key}, event_id=f"evt_{key}")
    admin.for_tenant("rival").events.publish("order.paid", event_id="evt_rival")
    drain()
    pages = crawl(home)
    shown = " ".join(" ".join(page.texts("body")) for page in pages)
    assert not OPERATORS_WORDS.findall(shown.replace("outbox-routing-key", ""))
    real = receiver.requests[-1].headers
    assert {name.lower() for name in {*test.headers} ^ {*real}} == {
        "outbox-test",
        "outbox-example-of",
    }
    assert set(home.follow("Guide").texts(".list code")) <= {name.lower() for name in test.headers}
    for hidden in ("evt_order.shipped", "internal", "rival", "own-ledger", ">ledger<"):
        assert hidden not in "".join(page.response.text for page in pages)

    deliveries = home.follow("Deliveries")
    assert deliveries.texts("td.name a") == ["order.paid", "order.shipped"]
    assert deliveries.texts("td.name .tag") == ["test"]
    for text in (" evt_order.paid ", receiver.requests[-1].webhook_id):
        by_id = home.visitor.open(deliveries.path, event_id=text)
        assert by_id.texts("td.name a") == ["order.paid"]
    failure = home.visitor.open(home.path).follow("1 failed").follow("order.paid")
    assert failure.texts(".timeline pre, #payload") == [
        "the ledger is locked",
        '{ "of": "order.paid" }',
    ]
    assert failure.follow("Download").response.json() == {"of": "order.paid"}
    receiver.respond = lambda request: 200
    assert failure.press("Replay").path == failure.path
    assert drain().succeeded == ("evt_order.paid",)

    rotated = endpoint.press("Rotate secret")
    assert (
        rotated.texts("#secret")
        == [acme.endpoints.secret(staffs_name(acme, "127.0.0.1"))]
        != [secret]
    )
    assert rotated.follow("Go to the endpoint").press("Pause").texts(".heading .badge") == [
        "Paused"
    ]
    assert "No endpoints yet" in home.visitor.open(endpoint.path).press("Delete").text


def test_the_form_shows_each_mistake_beside_its_field_and_loses_only_secrets(site, acme, receiver):
    acme.endpoints.add(
        "shop",
        receiver.url("/?key=hush"),
        keys="order.*",
        headers={"Authorization": "Bearer hush"},
        portal=True,
    )
    home = enter(site, acme)
    form = home.follow("Add an endpoint")
    good = {"url": receiver.url(), "keys": "refund.issued", "description": "For refunds"}
    for change, fields in (
        ({"keys": [], "headers": "no colon"}, ["keys", "headers"]),
        ({"url": "ftp://127.0.0.1/"}, ["url"]),
        ({"url": "http://["}, ["url"]),
        ({"name": "shop"}, ["name"]),
        (
            {"url": "http://10.0.0.1/", "name": "shop", "description": "x" * 1001, "keys": []}
            | {"headers": "Host: a"},
            ["url", "name", "description", "keys", "headers"],
        ),
        ({"name": "a b"}, ["name"]),
    ):
        refused = form.press("Add the endpoint", 400, **good | change)
        assert [one["name"] for one in refused.html.select("[aria-invalid]")] == fields
        kept = {name: value for name, value in (good | change).items() if value}
        shown = refused.form("Add the endpoint")[1]
        withheld = {name for name in kept if shown[name] != kept[name]}
        assert all("<type again>" in shown[name] for name in withheld)
        assert withheld <= change.keys() & {"url", "headers"}
        assert bool(refused.texts("#withheld")) == bool(withheld)
    for _ in "ab":
        form.press("Add the endpoint", **good)
    names = home.visitor.open(home.path).texts(".endpoints a.text")
    assert sorted(names) == ["127.0.0.1", "127.0.0.1-2", "shop"]

    edit = home.follow("shop").follow("Edit")
    assert "hush" not in edit.response.text
    assert edit.form("Save")[1]["keys"] == "order.*"
    edit.press("Save", keys=["order.*", "refund.issued"], description="Orders")
    assert [one.key for one in acme.bindings.list(endpoint="shop")] == ["order.*", "refund.issued"]
    assert "is now “Orders”" in edit.press("Save", 409, description="Late").text
    assert acme.endpoints.get("shop").description == "Orders"


def test_only_a_live_link_of_that_tenant_opens_the_portal(site, acme, admin, db, receiver):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True)
    stranger = Visitor(site)
    for token in ("", "é", ADMIN_TOKEN, acme.tokens.create().token):
        assert "This link has expired" in stranger.open("/portal", 403, token=token).text
    link = acme.tokens.create_portal_link(base_url=site)
    stranger.open("/ui/sign-in").press("Sign in", 403, token=link.token)

    rival = enter(site, admin.for_tenant("rival")).visitor
    rival.http.headers["Cookie"] = "; ".join(map("=".join, rival.http.cookies.items()))
    for path in PAGES:
        rival.open(path.format(**ANY), 403)
    for path in ACTIONS:
        rival.post(path.format(**ANY), {}, 403)

    first_tab = enter(site, acme).follow("shop")
    visitor = first_tab.visitor
    assert enter(site, admin.for_tenant("rival"), visitor).path == "/portal/rival/"
    enter(site, acme, visitor)
    first_tab.press("Pause")
    db.outbox_tokens.update_many({}, {"$set": {"expiresAt": datetime(2020, 1, 1, tzinfo=UTC)}})
    assert "Nothing was changed" in first_tab.press("Delete", 403).text
    assert acme.endpoints.get("shop").state == "paused"


def test_a_read_only_link_is_offered_no_button(site, acme, receiver, drain):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True)
    acme.events.publish("order.paid")
    receiver.respond = lambda request: 500
    drain()
    pages = crawl(enter(site, acme, read_only=True))
    assert "Given up" in "".join(page.text for page in pages)
    assert [button for page in pages for button in page.buttons] == []
    assert "not change" in pages[0].visitor.open("/portal/acme/endpoints/shop/edit", 403).text


def test_a_browser_that_drops_the_cookie_is_offered_a_new_tab(site, acme):
    visitor, link = Visitor(site), acme.tokens.create_portal_link(base_url=site)
    # A cookie for a frame is Secure, so this client does not send it back without TLS.
    visitor.http.headers["Sec-Fetch-Dest"] = "iframe"
    page = visitor.open("/portal", 403, token=link.token)
    assert "SameSite=None; Secure; Partitioned" in page.response.history[0].headers["set-cookie"]
    del visitor.http.headers["Sec-Fetch-Dest"]
    assert page.follow("Open in a new tab").path == "/portal/acme/"


def test_the_owner_sets_the_look_and_who_may_frame_it(serve, acme):
    def policy(page):
        return page.response.headers["content-security-policy"]

    assert "frame-ancestors 'none'" in policy(enter(serve().url, acme))
    logo = "https://cdn.shop.test/logo.svg"
    site = serve(portal_origins="https://shop.test", portal_logo=logo, portal_color="#fc0").url
    page = enter(site, acme)
    assert policy(page).endswith(
        "img-src 'self' https://cdn.shop.test; frame-ancestors https://shop.test"
    )
    assert "frame-ancestors 'none'" in policy(page.visitor.open("/ui/sign-in"))
    assert page.html.select_one(".brand img")["src"] == logo
    theme = page.visitor.open(page.html.select("link")[-1]["href"]).response.text
    assert "--accent: #ffcc00; --on-accent: #000;" in theme
    assert [text_color_on(color) for color in ("#767676", "#777777")] == ["#fff", "#000"]


@contextmanager
def mounted(settings):
    inner = create_app(type(settings)(**settings.given | {"api_token": ADMIN_TOKEN}))
    outer = Starlette(routes=[Mount("/a/hooks", inner)])
    server = uvicorn.Server(uvicorn.Config(outer, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()
    inner.state.store.close()


@pytest.fixture(params=["mounted", "public_url"])
def prefixed(request, serve, settings):
    if request.param == "public_url":
        yield serve(public_url="http://127.0.0.1/a/hooks").url
    else:
        with mounted(settings) as url:
            yield url


def test_every_url_and_cookie_stays_under_a_prefix(prefixed, acme, receiver, drain):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True)
    acme.events.publish("order.paid")
    drain()
    portal = enter(prefixed, acme, prefix="/a/hooks")
    dashboard = Visitor(prefixed).open("/a/hooks/ui/endpoints").press("Sign in", token=ADMIN_TOKEN)
    for first, prefix in ((portal, "/a/hooks/portal/"), (dashboard, "/a/hooks/")):
        endpoint = first.follow("shop").press("Pause").press("Resume")
        pages = [first, endpoint, first.follow("Deliveries"), endpoint.follow("Edit")]
        for element in (
            one for page in pages for one in page.html.select("[href], [src], [action]")
        ):
            url = element.get("href") or element.get("src") or element["action"]
            assert url.startswith((prefix, "#")), element
        for asset in first.html.select("link, script"):
            first.visitor.open(asset.get("href") or asset["src"])
        assert all(f"{one.path}/".startswith(prefix) for one in first.visitor.http.cookies)


def test_a_form_does_not_drop_an_event_type_that_was_added_since(site, acme, receiver):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True)
    stale = enter(site, acme).follow("shop").follow("Edit")
    acme.bindings.add("events", "refund.issued", endpoint="shop")
    stale.press("Save", description="Orders")
    assert [one.key for one in acme.bindings.list()] == ["order.paid", "refund.issued"]


def test_no_page_shows_the_staffs_webhook_or_what_their_transform_strips(
    site, acme, receiver, drain
):
    acme.endpoints.add("fraud-desk", receiver.url(), keys="#")
    transform = "total={{ payload.total }}"
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True, transform=transform)
    acme.events.publish("order.paid", {"total": 8, "margin": "hush"})
    drain()
    home = enter(site, acme)
    pages = crawl(home)
    html = "".join(page.response.text for page in pages)
    assert [word for word in ("total=8", "hush", "fraud-desk") if word in html] == ["total=8"]
    (link,) = {link["href"] for page in pages for link in page.html.select("a.download")}
    for url in (link, link.partition("?")[0]):
        assert home.visitor.open(url).response.text == "total=8"


@pytest.mark.parametrize(
    "option", [{"filter": {"total": 8}}, {"transform": "{{ payload }}"}, {"batch": {"size": 5}}]
)
def test_what_the_staff_have_locked_is_not_offered(site, acme, receiver, option):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True, **option)
    page, are_types_open = enter(site, acme).follow("shop"), "batch" in option
    assert ("Delete" in page.buttons) == ("Change" in page.texts("a")) == are_types_open
    form = page.follow("Edit")
    fields = form.form("Save")[1]
    assert ("keys" in fields, "batch.size" in fields) == (are_types_open, not are_types_open)
    form.press("Save", description="Ours")
    assert acme.endpoints.get("shop").description == "Ours"
    assert [one.key for one in acme.bindings.list()] == ["order.paid"]


def test_the_form_says_when_the_customer_has_too_many_endpoints(site, admin, acme, receiver):
    admin.tenants.set_limits("acme", max_endpoints=1)
    acme.endpoints.add("127.0.0.1", receiver.url())
    form, typed = enter(site, acme).follow("Add an endpoint"), {"url": receiver.url(), "keys": "#"}
    assert "127.0.0.1-" not in form.press("Add the endpoint", **typed).text
    assert "at most 1 endpoints" in form.press("Add the endpoint", 400, **typed).text


@pytest.mark.parametrize("status", [400, 500])
def test_one_action_sends_all_that_failed_or_are_retrying(site, acme, receiver, drain, status):
    acme.endpoints.add("shop", receiver.url(), keys="order.paid", portal=True)
    acme.events.publish("order.paid", not_before=datetime(2999, 1, 1, tzinfo=UTC))
    home = enter(site, acme)
    receiver.respond = lambda request: status
    acme.events.publish("order.paid", event_id="failed")
    acme.events.publish("order.paid", event_id="cancelled")
    acme.endpoints.pause("shop")
    drain()
    acme.deliveries.cancel(acme.deliveries.list(event_id="cancelled").items[0].id)
    assert "Send all now" not in home.follow("shop").press("Resume").buttons
    drain()
    for number in range(25):
        acme.events.publish("order.paid", event_id=number)
    drain(retries=5)
    page = home.follow("shop")
    assert acme.endpoints.get("shop").held == (status == 500)
    assert re.search(r"1 failed and .* \d+ are waiting for a retry", page.text)
    assert "retrying" in home.visitor.open(home.path).texts(".endpoints")[0]

    receiver.respond = lambda request: 200
    page.press("Send all now")
    assert {*drain().succeeded} == {"failed", *map(str, range(25))}
    assert "Nothing was changed" in page.press("Send all now").text
    assert "Send all now" not in home.follow("shop").buttons


def test_choosing_all_types_keeps_what_the_staff_have_bound(site, acme, receiver):
    acme.endpoints.add("shop", receiver.url(), keys="special.offer", portal=True)
    form = enter(site, acme).follow("shop").follow("Edit")
    form.press("Save", keys=["#", "special.offer", "order.paid"])
    assert [one.key for one in acme.bindings.list()] == ["#", "special.offer"]


def test_a_type_that_left_the_catalogue_does_not_look_subscribed(site, admin, acme, receiver):
    form = enter(site, acme).follow("Add an endpoint")
    keys = ["order.paid", "refund.issued"]
    added = form.press("Add the endpoint", name="shop", url=receiver.url(), keys=keys)
    acme.bindings.add("events", "special.offer", endpoint=staffs_name(acme, "shop"))
    admin.event_types.delete("refund.issued")
    page = added.follow("Go to the endpoint")
    assert page.texts(".list li:has(.badge) code") == ["refund.issued"]
    assert "refund.issuedThis is no longer sent." in page.follow("Edit").text


def test_errors_and_refusals_are_in_a_customers_words(site, acme, db, receiver, drain):
    acme.endpoints.add("closed", f"http://127.0.0.1:{free_port()}/", keys="#", portal=True)
    acme.endpoints.add("ours", receiver.url(), portal=True)
    problem = {"problem": "the worker met KeyError", "lastError": "OUTBOX_PROXY_URL"}
    db.outbox_endpoints.update_one({"name": "ours"}, {"$set": problem})
    acme.events.publish("order.paid")
    drain()
    home = enter(site, acme)
    form = home.follow("Add an endpoint")
    pages = [*crawl(home), form.press("Add the endpoint", 400, url="http://10.0.0.1/")]
    pages += [home.visitor.open(f"/portal/acme/{at}/x", 404) for at in ("endpoints", "deliveries")]
    pages += [Visitor(site).open("/portal/", 403)]
    enter(site, acme, home.visitor, read_only=True)
    pages += [
        pages[0].visitor.post(
            "/portal/acme/endpoints/ours/pause", form.form("Add the endpoint")[1], 403
        )
    ]
    shown = " ".join(page.text for page in pages).replace("outbox-routing-key", "")
    assert not re.findall(
        OPERATORS_WORDS.pattern + r"|scope|\wError|Errno|call failed", shown, re.I
    )
    for words in ("could not connect to your server", "reached from the internet", "is read-only"):
        assert words in shown
    assert "cannot connect: " in acme.deliveries.list().items[0].last_error


def test_no_notice_says_that_a_disabled_endpoint_is_sent_to(site, acme, receiver, drain):
    acme.endpoints.add("shop", receiver.url(), portal=True)
    stale = enter(site, acme).follow("shop")
    receiver.respond = lambda request: 410
    assert "on its way" in stale.press("Send a test").text
    drain()
    page = stale.press("Send a test")
    assert (page.texts(".heading .badge"), "on its way" in page.text) == (["Disabled"], False)
    assert "Send a test" not in page.buttons
