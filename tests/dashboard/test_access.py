import time
from functools import partialmethod

from cryptography.fernet import Fernet

from outbox import handler
from outbox.local.ports import free_port
from outbox.web.dashboard.routes import ACTIONS, PAGES
from outbox.web.dashboard.sessions import SESSION_SECONDS
from tests.dashboard.visitor import Visitor
from tests.web.server import ADMIN_TOKEN

SESSION_COOKIE = "outbox_session"
URL = "http://127.0.0.1:9/hook"
ANY = {"ref": "0" * 24, "id": "x", "owner": "default", "name": "billing"}


def is_signed_out(visitor):
    return visitor.open("/ui/events").path.startswith("/ui/sign-in")


def test_every_page_and_action_needs_a_session(site):
    visitor = Visitor(site)
    _, fields = visitor.open("/ui/sign-in").form("Sign in")
    answers = [visitor.open(path.format(**ANY)) for path in PAGES]
    answers += [visitor.post(path.format(**ANY), fields) for path in ACTIONS]
    assert {page.path.partition("?")[0] for page in answers} == {"/ui/sign-in"}
    for token in ("wrong", "", "é"):
        assert "unknown or revoked" in answers[0].press("Sign in", 403, token=token).text
    for cookie in (ADMIN_TOKEN, "", "gAAAAA", "é"):
        visitor.http.cookies.set(SESSION_COOKIE, cookie)
        assert is_signed_out(visitor)


def test_signing_in_leads_on_to_our_own_pages_alone(site):
    wanted = "/ui/events?status=FAILED&tenant=acme"
    assert Visitor(site).open(wanted).press("Sign in", token=f" {ADMIN_TOKEN}\n").path == wanted
    visitor = Visitor(site)
    elsewhere = ("//elsewhere.invalid", "https://elsewhere.invalid/")
    for back in (*elsewhere, "/\\x", "/ui/..//x", "/ui/%2e%2E/x", "/\n"):
        action, fields = visitor.open("/ui/sign-in").form("Sign in")
        fields |= {"token": ADMIN_TOKEN, "back": back}
        answer = visitor.post(action, fields, 303, allow_redirects=False).response
        assert answer.headers["location"] == "/"


def test_the_cookie_hides_the_token_and_is_secure_behind_tls(site):
    visitor = Visitor(site)
    action, fields = visitor.open("/").form("Sign in")
    options = {"allow_redirects": False, "headers": {"Origin": "https://outbox.invalid"}}
    answer = visitor.post(action, fields | {"token": ADMIN_TOKEN}, 303, **options).response
    cookie, *attributes = answer.headers["set-cookie"].split("; ")
    assert cookie.startswith(SESSION_COOKIE)
    assert ADMIN_TOKEN not in cookie
    assert {"HttpOnly", "SameSite=lax", "Secure"} <= set(attributes)


def test_a_session_holds_on_any_server_until_its_token_or_its_time_ends(serve, admin, monkeypatch):
    first, second, changed = serve().url, serve().url, serve(api_token="another token").url
    token = admin.for_tenant("acme").tokens.create()
    operator, tenant = Visitor(first).sign_in(ADMIN_TOKEN), Visitor(first).sign_in(token.token)
    for url, signed_out in ((changed, True), (second, False)):
        operator.url = tenant.url = url
        assert (is_signed_out(operator), is_signed_out(tenant)) == (signed_out, signed_out)

    admin.for_tenant("acme").tokens.revoke(token.id)
    assert (is_signed_out(operator), is_signed_out(tenant)) == (False, True)
    operator.open("/").press("Sign out")
    assert is_signed_out(operator)

    long_ago = int(time.time()) - SESSION_SECONDS - 60
    monkeypatch.setattr(
        Fernet, "encrypt", partialmethod(Fernet.encrypt_at_time, current_time=long_ago)
    )
    operator.sign_in(ADMIN_TOKEN)
    assert is_signed_out(operator)


def test_a_form_from_elsewhere_changes_nothing(serve, admin):
    admin.endpoints.add("billing", URL)
    url = serve().url
    visitor, other = (Visitor(url).sign_in(t) for t in (ADMIN_TOKEN, admin.tokens.create().token))
    action, fields = visitor.open("/ui/endpoints/default/billing").form("Pause")
    _, others = other.open("/ui/endpoints/default/billing").form("Pause")

    for path in [*ACTIONS, "/ui/sign-in"]:
        visitor.post(path.format(**ANY), {}, 403)
    for csrf in ("", "é", others["csrf"]):
        visitor.post(action, {"csrf": csrf}, 403)
    for source in ("cross-site", "same-site"):
        visitor.post(action, fields, 403, headers={"Sec-Fetch-Site": source})
    planted = {**visitor.http.cookies, "outbox_form": other.http.cookies["outbox_form"]}
    Visitor(url).post(action, others, 403, cookies=planted)
    visitor.open(action, 404)
    visitor.post(action, fields | {"filler": "x" * 300_000}, 413)
    visitor.post(action, b"\xff=1", 400)
    assert admin.endpoints.get("billing").state == "active"

    visitor.post(action, fields, headers={"Sec-Fetch-Site": "same-origin"})
    assert admin.endpoints.get("billing").state == "paused"


def test_a_tenant_sees_itself_alone_and_none_of_the_deployment(
    site, operator, admin, db, receiver, drain
):
    @handler("ledger", keys=["#"], tenant="*")
    def book(event):
        raise RuntimeError("internal-detail")

    receiver.respond = lambda request: (500, {}, "our own words")
    acme, rival = admin.for_tenant("acme"), admin.for_tenant("rival")
    for one in (acme, rival):
        one.endpoints.add(f"{one.tenant}-hook", receiver.url(), keys="#")
        one.events.publish("order.paid", event_id=f"{one.tenant}-1")
    drain()
    db.outbox_attempts.update_many({}, {"$set": {"worker": "internal-host"}})
    tenant = Visitor(site).sign_in(acme.tokens.create().token)

    pages, seen = ["/", "/ui/search?q=order.paid", "/ui/search?q=acme-1"], {}
    for path in pages:
        page = seen[path] = tenant.open(path)
        links = {link["href"] for link in page.html.select("a[href^='/']:not(.download)")}
        pages += sorted(link for link in links - {*pages} if link.count("=") < 2)
    shown = "".join(page.response.text for page in seen.values())
    for hidden in ("rival", "internal-", "Workers", "worker is running", "Another tenant"):
        assert hidden not in shown
    own = seen["/ui/search?q=acme-1"]
    assert "our own words" in own.text
    assert "Only the administrator can act on it" in own.text
    assert own.buttons.count("Replay") == 1

    theirs = operator.find("rival-1")
    assert "internal-detail" in theirs.text
    assert "internal-host" in theirs.text
    assert "Nothing has this id" in tenant.find("rival-1").text
    _, fields = own.form("Replay")
    for status, path in (
        (404, theirs.path),
        (404, f"{theirs.path}/payload"),
        (403, "/ui/endpoints/rival/rival-hook"),
        (403, "/ui/endpoints/*/ledger"),
        (403, "/ui/deliveries?endpoint=rival/rival-hook"),
        (403, "/?tenant=rival"),
        (403, "/?tenant=*"),
    ):
        tenant.open(path, status)
    tenant.post(theirs.form("Replay")[0], fields, 404)
    tenant.post("/ui/endpoints/rival/rival-hook/delete", fields, 403)
    tenant.post("/ui/replay?status=FAILED", fields)
    assert {delivery.status for delivery in rival.deliveries.list()} == {"FAILED"}

    switched = operator.open("/ui/events", status="FAILED")
    assert sorted(switched.texts("td a.mono")) == ["acme-1", "rival-1"]
    assert switched.follow("rival").follow("Failed").texts("td a.mono") == ["rival-1"]


def test_without_mongodb_each_page_is_a_friendly_503(serve):
    away = serve(mongo_url=f"mongodb://user:hush@127.0.0.1:{free_port()}/x", mongo_timeout=0.05)
    visitor = Visitor(away.url)
    sign_in = visitor.open("/ui/sign-in")
    tenants_token = f"obx_{'0' * 16}_{'0' * 64}"
    answers = [sign_in.press("Sign in", 503, token=token) for token in (tenants_token, ADMIN_TOKEN)]
    answers += [visitor.open(path, 503) for path in ("/ui/events", "/ui/search?q=evt_1")]
    for page in answers:
        assert page.texts("h1") == ["The database is not answering"]
        assert page.response.headers["retry-after"]
        assert "hush" not in page.response.text


def test_pages_carry_a_strict_policy_and_stay_out_of_the_api(operator):
    for page in (operator.open("/"), operator.open("/ui/sign-in"), operator.open("/ui/no", 404)):
        policy = page.response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none';")
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert page.response.headers["cache-control"] == "no-store"
    for asset in page.html.select("link, script"):
        answer = Visitor(operator.url).http.get(operator.url + (asset.get("href") or asset["src"]))
        assert "immutable" in answer.headers["cache-control"]
    operator.open("/ui/static/missing.css", 404)
    operator.open("/api/v1/endpoints", 401)
    operator.http.headers["Authorization"] = f"Bearer {ADMIN_TOKEN}"
    paths = operator.open("/api/v1/openapi.json").response.json()["paths"]
    assert not [path for path in paths if path == "/" or path.startswith("/ui")]


def test_a_form_that_outlived_its_session_leads_to_the_sign_in_and_back(site, admin):
    admin.endpoints.add("billing", URL)
    visitor = Visitor(site)
    other_sign_in = visitor.open("/ui/sign-in")
    page = visitor.sign_in(ADMIN_TOKEN).open("/ui/endpoints/default/billing", tenant="default")
    page.press("Sign out")
    sign_in = page.press("Pause")
    assert "nothing was changed" in sign_in.text
    assert admin.endpoints.get("billing").state == "active"
    assert sign_in.press("Sign in", token=ADMIN_TOKEN).path == page.path

    other_sign_in.press("Sign in", token=ADMIN_TOKEN)
    page.press("Pause")
    assert admin.endpoints.get("billing").state == "paused"


def test_support_staff_see_every_tenant_and_are_offered_no_action(site, admin, receiver, drain):
    receiver.respond = lambda request: 500
    for tenant in map(admin.for_tenant, ("acme", "rival")):
        tenant.endpoints.add("hook", receiver.url(), keys="#")
        tenant.events.publish("order.paid", event_id=f"{tenant.tenant}-1")
    drain()
    support = Visitor(site).sign_in(admin.for_tenant("*").tokens.create(scopes=["read"]).token)
    events = support.open("/ui/events", status="FAILED")
    assert sorted(events.texts("td a.mono")) == ["acme-1", "rival-1"]
    pages = [events, support.open("/"), events.follow("acme-1"), events.follow("Deliveries")]
    pages += [
        support.open("/ui/endpoints").follow("hook"),
        support.open("/ui/replay?status=FAILED"),
    ]
    assert [button for page in pages for button in page.buttons] == []
    support.open("/ui/audit-log", 403)
    publisher = admin.tokens.create(scopes=["publish"]).token
    Visitor(site).open("/ui/sign-in").press("Sign in", 403, token=publisher)


def test_the_audit_log_shows_who_did_what_through_which_interface(site, operator, admin):
    acme = admin.for_tenant("acme")
    acme.endpoints.add("billing", URL)
    operator.open("/ui/endpoints/acme/billing").press("Pause")
    log = operator.open("/").follow("Admin").follow("Audit log")
    newest = acme.audit_log.list().items[0]
    assert "pause" in newest.action
    for text in (newest.action, "billing", "dashboard", "acme"):
        assert text in log.texts("tbody tr")[0]
    assert len(log.follow(newest.action).texts("tbody tr")) == 1 < len(log.texts("tbody tr"))
    tenant = Visitor(site).sign_in(acme.tokens.create().token)
    assert "Audit log" not in tenant.open("/ui/audit-log", 403).texts("nav a")
