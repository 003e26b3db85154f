from datetime import timedelta

import pytest

from tests.manage.helpers import URL, only
from tests.web.server import ADMIN_TOKEN, ok, problem

KEY = {"x-wq-rkey": "k"}
TO_QUEUE = KEY | {"x-wq-queue": "q", "x-wq-link": f'<{URL}>; rel="wq"'}


@pytest.fixture
def wq(api):
    ok(api.post("/exchange/x?type=direct"), 201)
    ok(api.post("/queue/q"), 201)
    return api


def test_declaring_binding_and_deleting_answer_as_in_the_table(wq):
    assert "exists" in problem(wq.post("/exchange/x?type=topic"), 400)
    assert "exists" in problem(wq.post("/queue/q"), 400)
    assert "direct" in problem(wq.post("/exchange/y?type=headers"), 400)
    assert "type=" in problem(wq.post("/exchange/y"), 400)
    assert "built in" in problem(wq.delete("/exchange/events"), 400)
    for headers in (TO_QUEUE, {"x-wq-routing-key": "", "x-wq-exchange": "events"}):
        ok(wq.post("/exchange/x/bind", headers=headers), 201)
        ok(wq.post("/exchange/x/bind", headers=headers), 201)
        ok(wq.delete("/exchange/x/bind", headers=headers), 204)
        problem(wq.delete("/exchange/x/bind", headers=headers), 404)
    for path in ("/exchange/x", "/queue/q"):
        ok(wq.delete(path), 204)
        problem(wq.delete(path), 404)
        problem(wq.delete(path + " !"), 404)
    assert ok(wq.get("endpoints"))["items"] == []


def test_a_bad_binding_says_what_is_missing_or_malformed(wq):
    faults = [
        ({"x-wq-rkey": None}, "routing key is missing"),
        ({"x-wq-routing-key": "other"}, "differ"),
        ({"x-wq-queue": None}, "x-wq-queue is missing"),
        ({"x-wq-link": None}, "x-wq-link is missing"),
        ({"x-wq-exchange": "events"}, "not both"),
        ({"x-wq-queue": "absent"}, "no queue 'absent'"),
        ({"x-wq-link": URL}, "malformed"),
        ({"x-wq-link": f"<{URL}>" + ";a " * 3000 + '"'}, "malformed"),
        ({"x-wq-link": "<a>" + " " * 30_000 + "x"}, "malformed"),
        ({"x-wq-link": f'<{URL}>; rel="next"'}, 'rel="wq"'),
        ({"x-wq-link": '<file:///x>; rel="wq"'}, "http://"),
        ({"x-wq-link": f'<{URL}>; rel="wq"; wq-method="BREW"'}, "BREW"),
    ]
    for change, words in faults:
        assert words in problem(wq.post("/exchange/x/bind", headers=TO_QUEUE | change), 400)
    assert "absent" in problem(wq.post("/exchange/absent/bind", headers=TO_QUEUE), 400)
    assert ok(wq.get("endpoints"))["items"] == []


def test_a_link_is_read_as_in_a_link_header(wq, admin):
    link = f'<{URL}/other>; rel=next, <{URL}/a,b;c>;title="x, y; z";REL=wq; wq-method=put'
    ok(wq.post("/exchange/x/bind", headers=TO_QUEUE | {"x-wq-link": link}), 201)
    target = admin.endpoints.get("q").target
    assert (target["url"], target["method"]) == (f"{URL}/a,b;c", "PUT")
    ok(wq.post("/exchange/x/bind", headers=TO_QUEUE), 201)
    assert admin.endpoints.get("q.2").target["method"] == "POST"  # Webhooq would use GET.


def test_a_message_is_stored_once_and_expires_after_twelve_hours(wq, admin):
    for path in ("/exchange/x", "/exchange/x/publish"):
        answer = wq.post(path, headers={"x-wq-rkey": "", "x-wq-msg-id": "m/é".encode()}, data=path)
        assert (answer.status_code, answer.headers["x-wq-msg-id"]) == (202, "m/Ã©")
    event = admin.events.get(only(admin.events.list()).event_id)
    assert (event.event_id, event.routing_key, event.payload) == ("m/é", "", "/exchange/x")
    assert event.expires_at - event.created_at == timedelta(hours=12)
    assert "routing key" in problem(wq.post("/exchange/x/publish"), 400)
    assert "absent" in problem(wq.post("/exchange/absent/publish", headers=KEY), 400)
    assert "outbox.system" in problem(wq.post("/exchange/outbox.system", headers=KEY), 400)
    assert "UTF-8" in problem(wq.post("/exchange/x", headers=KEY | {"x-a": b"\xff"}), 400)


def test_credentials_and_hop_by_hop_headers_are_not_even_stored(wq, db):
    dropped = {
        "Cookie": "a=b",
        "X-Api-Key": "k",
        "Proxy-Authorization": "Basic eA==",
        "Connection": "keep-alive, X-Hop",
        "X-Hop": "1",
        "X-Forwarded-Authorization": f"Bearer {ADMIN_TOKEN}",
        "Webhook-Signature": "v1,forged",
    }
    ok(wq.post("/exchange/x", headers=KEY | dropped | {"Idempotency-Key": "kept"}), 202)
    stored = set(db.outbox_events.find_one()["headers"]) - {"user-agent", "accept-encoding"}
    assert stored == {"accept", "idempotency-key", "x-wq-rkey", "x-wq-msg-id"}


def test_the_tenant_can_come_from_the_host(serve, admin):
    api = serve(tenant_from_host=True)
    ok(api.post("/exchange/events", headers=KEY | {"Host": "Acme.Example:8000"}), 202)
    assert only(admin.for_tenant("*").events.list()).tenant == "acme.example"
    acme = api.using(admin.for_tenant("acme.example").tokens.create().token)
    ok(acme.post("/queue/q", headers={"Host": "acme.example"}), 201)
    problem(acme.post("/queue/q", headers={"Host": "zeta.example"}), 403)
    problem(api.post("/queue/q", headers={"Host": "*"}), 400)
