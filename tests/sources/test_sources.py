import base64
import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from slack_sdk.signature import SignatureVerifier
from stripe import WebhookSignature

from outbox import (
    BadSignature,
    ConfigurationError,
    Conflict,
    Inbox,
    InvalidInput,
    NotFound,
    handler,
)
from outbox.manage import Admin
from outbox.manage import sources as sources_module
from tests.dashboard.visitor import Visitor
from tests.web.server import ADMIN_TOKEN, ok, problem

SECRET = "whsec_first-secret"
PATH = "/sources/default/pay"


def from_stripe(event_id="evt_1", secret=SECRET, age=0, **fields):
    text = json.dumps({"id": event_id, "type": "invoice.paid"} | fields, indent=3)
    header = WebhookSignature.generate_signature_header(text, secret, int(time.time()) - age)
    return text.encode(), {"Stripe-Signature": header, "Content-Type": "application/json"}


def post(api, request, path=PATH):
    return api.using(None).post(path, data=request[0], headers=request[1])


def test_a_customer_can_neither_forge_nor_forestall_an_event_that_takes_effect_once(
    api, admin, db, drain
):
    db.create_collection("ledger")

    @handler("book", keys="pay.invoice.paid", transactional=True)
    def book(event, session):
        ledger = session.client.get_default_database().ledger
        ledger.insert_one({"id": event.event_id, "body": event.body}, session=session)

    new = {"name": "pay", "provider": "stripe", "secret": SECRET}
    source = ok(api.post("sources?tenant=acme", json=new), 201)
    assert source["url"] == f"{api.url}/sources/acme/pay"
    customer = api.using(admin.for_tenant("acme").tokens.create().token)
    forged = {"routingKey": "pay.invoice.paid"}
    ok(customer.post("events", json=forged), 202)
    ok(customer.post("events", json=forged | {"eventId": "outbox:pay:evt_1"}), 202)

    request = from_stripe()
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: ok(post(api, request, "/sources/acme/pay")), range(4)))
    assert sorted(answer["duplicate"] for answer in answers) == [False, True, True, True]
    drain()
    assert list(db.ledger.find({}, {"_id": 0})) == [{"id": "outbox:pay:evt_1", "body": request[0]}]


def test_refusals_store_no_event_and_show_on_the_page_with_their_reason(serve, db):
    api = serve(max_payload=2000)
    operator = Visitor(api.url).sign_in(ADMIN_TOKEN)
    form = operator.open("/ui").follow("Sources")
    wrong = form.press("Add the source", 400, name="pay", provider="hmac", secret=SECRET)
    assert "needs the option header" in wrong.text
    page = wrong.press("Add the source", provider="stripe", secret=SECRET)
    assert page.texts("#source-url") == [api.url + PATH]
    assert SECRET not in wrong.response.text + page.response.text

    for request, status in [
        (from_stripe(secret="wrong"), 401),
        (from_stripe(secret="also wrong"), 401),
        (from_stripe(age=400), 401),
        (from_stripe(filler="x" * 2000), 413),
        (from_stripe(event_id=None), 400),
        (from_stripe(type="line\nbreak"), 400),
    ]:
        assert "OUTBOX_" not in problem(post(api, request), status)
    unsigned = (b"{}", {})
    assert len({post(api, unsigned, path).text for path in (PATH, "/sources/acme/other")}) == 1
    problem(post(api, from_stripe(), "/sources/default/other"), 401)
    assert db.outbox_events.count_documents({}) == 0
    shown = operator.open(page.path).texts("#refusals li")
    words = ("control character", "no id", "OUTBOX_MAX_PAYLOAD", "timestamp", "2 requests")
    words += ("is missing",)
    assert [sum(word in line for line in shown) for word in words] == [1] * len(shown)

    page.press("Rotate secret", secret="wrong", overlap="0")
    ok(post(api, from_stripe(secret="wrong")))
    assert ok(api.get("sources/pay"))["description"] == ""
    page.press("Save", description="Billing")
    assert ok(api.get("sources/pay"))["description"] == "Billing"
    assert "no source yet" in page.press("Delete").text
    problem(post(api, from_stripe(secret="wrong")), 401)


def test_a_write_that_no_majority_confirmed_is_not_acknowledged(api, admin, mongo_client):
    admin.sources.add("pay", "stripe", SECRET)
    ok(post(api, from_stripe("warm-up")))
    failure = {"code": 64, "errmsg": "waiting for replication timed out"}
    data = {
        "failCommands": ["update"],
        "appName": "celery-mongo-outbox",
        "writeConcernError": failure,
    }
    mongo_client.admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=data)
    try:
        for _ in ("the first request", "its repeat"):
            problem(post(api, from_stripe()), 503)
    finally:
        mongo_client.admin.command("configureFailPoint", "failCommand", mode="off")
    assert ok(post(api, from_stripe()))["duplicate"]


def test_slack_gets_its_challenge_back_only_if_it_signed(api, admin, db):
    admin.sources.add("pay", "slack", SECRET)
    body, now = b'{"type": "url_verification", "challenge": "abc"}', str(int(time.time()))
    signature = SignatureVerifier(SECRET).generate_signature(timestamp=now, body=body)
    headers = {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": now}
    assert ok(post(api, (body, headers))) == {"challenge": "abc"}
    problem(post(api, (body.replace(b"abc", b"abd"), headers)), 401)
    assert db.outbox_events.count_documents({}) == 0


def test_any_body_is_kept_with_the_providers_own_headers_and_no_others(
    admin, add_endpoint, receiver, drain
):
    add_endpoint()
    admin.sources.add("shop", "shopify", SECRET)
    body = b"\xff\x00<order/>"
    headers = {
        "X-Shopify-Hmac-SHA256": base64.b64encode(
            hmac.digest(SECRET.encode(), body, "sha256")
        ).decode(),
        "X-Shopify-Webhook-Id": "long" * 100,
        "X-Shopify-Topic": "orders/paid",
        "X-Shopify-Shop-Domain": "a.example",
        "Content-Type": "text/xml",
        "Cookie": "private",
    }
    first, again = (admin.sources.receive("shop", body, headers) for _ in range(2))
    assert (first.event_id, again.duplicate) == (again.event_id, True)
    drain()
    (request,) = receiver.requests
    assert (request.body, request.headers["content-type"]) == (body, "text/xml")
    assert request.headers["outbox-routing-key"] == "shop.orders/paid"
    assert request.headers["x-shopify-shop-domain"] == "a.example"
    assert "cookie" not in request.headers
    assert "x-shopify-hmac-sha256" not in request.headers


def test_an_old_secret_works_until_its_overlap_ends(admin, store, monkeypatch):
    def accepted():
        found = set()
        for secret in (SECRET, "second", "third"):
            try:
                admin.sources.receive("pay", *from_stripe(secret=secret))
                found.add(secret)
            except BadSignature:
                continue
        return found

    admin.sources.add("pay", "stripe", SECRET)
    assert admin.sources.rotate_secret("pay", "second", overlap="1h").overlap_until
    admin.sources.rotate_secret("pay", "third", overlap="3h")
    assert accepted() == {SECRET, "second", "third"}
    later = store.clock.now() + timedelta(hours=2)
    monkeypatch.setattr(store.clock, "now", lambda: later)
    assert accepted() == {"second", "third"}
    assert admin.sources.rotate_secret("pay", "third", overlap=0).overlap_until is None
    assert accepted() == {"third"}


def test_a_new_secret_key_is_reported_by_the_doctor_and_taken_by_reseal(
    admin, store, settings, outbox
):
    admin.sources.add("pay", "stripe", SECRET)
    new = {"OUTBOX_SECRET_KEY": "another key, which is long enough as well"}
    both = new | {"OUTBOX_OLD_SECRET_KEYS": settings.secret_key.get_secret_value()}
    moved = Admin.from_store(store, settings.changed(secret_key=new["OUTBOX_SECRET_KEY"]))
    with pytest.raises(ConfigurationError):
        moved.sources.receive("pay", *from_stripe())
    assert "OUTBOX_SECRET_KEY" in outbox("source", "show", "pay").stdout
    assert (
        "cannot open the secrets of the source pay" in outbox("doctor", code=None, env=new).stdout
    )
    assert "the source pay still need" in outbox("doctor", code=None, env=both).stdout
    assert outbox.json("endpoint", "reseal", env=both) == {"resealed": 1}
    assert not moved.sources.receive("pay", *from_stripe()).duplicate


def test_export_has_no_secret_and_erasure_leaves_no_source_or_late_event(admin, db, monkeypatch):
    acme = admin.for_tenant("acme")
    for tenant in ("acme", "acme.eu", "acme2"):
        admin.for_tenant(tenant).sources.add("pay", "stripe", SECRET)
    records = list(admin.tenants.export("acme"))
    assert [one["data"]["tenant"] for one in records if one["type"] == "source"] == ["acme"]
    stored = [list(db[name].find()) for name in db.list_collection_names()]
    assert SECRET not in f"{records}{stored}"

    def erase_meanwhile(*arguments):
        admin.tenants.erase("acme")
        return as_event(*arguments)

    as_event = sources_module._as_event
    monkeypatch.setattr(sources_module, "_as_event", erase_meanwhile)
    with pytest.raises(Conflict, match="erased"):
        acme.sources.receive("pay", *from_stripe())
    with pytest.raises(NotFound):
        acme.sources.receive("pay", *from_stripe())
    assert db.outbox_events.count_documents({}) == 0
    assert [one.tenant for one in admin.for_tenant("*").sources.list()] == ["acme.eu", "acme2"]


def test_the_commands_and_a_file_manage_a_source(outbox, admin, tmp_path):
    added = outbox("source", "add", "pay", "hmac", "--header", "X-Sig", input=f"{SECRET}\n")
    assert PATH in added.stdout
    assert SECRET not in added.output
    with pytest.raises(Conflict):
        admin.sources.add("pay", "stripe", SECRET)
    with pytest.raises(InvalidInput, match="header"):
        admin.sources.update("pay", header=None)
    assert outbox.json("source", "update", "pay", "--id-from", "body:id")["idFrom"] == "body:id"
    outbox("source", "rotate", "pay", "--secret", "second")

    (file := tmp_path / "outbox.toml").write_text(
        '[sources.pay]\nprovider = "stripe"\nsecret = { env = "S" }\n'
        '[sources.code]\nprovider = "github"\nsecret = "s"\n'
    )

    def apply():
        changes = outbox.json("apply", file, env={"S": "third"})["changes"]
        return [(one["action"], *one["fields"]) for one in changes]

    assert apply() == [("update", "provider", "header", "id_from", "secret"), ("create",)]
    assert apply() == [("unchanged",)] * 2
    for secret in ("second", "third"):
        admin.sources.receive("pay", *from_stripe(secret=secret))
    outbox("source", "delete", "pay")
    assert [one["name"] for one in outbox.json("source", "list")["items"]] == ["code"]


def test_no_source_can_have_routing_keys_within_anothers(admin):
    with pytest.raises(InvalidInput, match="dot"):
        admin.sources.add("partner.bank", "github", SECRET)


def test_no_error_repeats_a_secret_that_looks_like_a_file(outbox):
    assert "hush" not in outbox("source", "add", "a", "github", "--secret", "@hush", code=2).stderr


def test_an_inbox_takes_any_provider(db):
    inbox, ids = Inbox(db, "pay", keys=SECRET, provider="stripe"), []
    for _ in range(2):
        inbox.receive(*from_stripe(), lambda message, session: ids.append(message.webhook_id))
    assert ids == ["evt_1"]
