"""What a receiver sees."""

import base64
import re
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote

import pytest
from standardwebhooks import Webhook, WebhookAsymmetric, WebhookVerificationError

from outbox.endpoints.kinds import open_target
from outbox.endpoints.webhook.spec import rotate, verification_key
from outbox.model.reply import Outcome


def verify(endpoint, key, request):
    verifier = Webhook(key) if key.startswith("whsec_") else WebhookAsymmetric(endpoint.id, [key])
    verifier.verify(request.body, dict(request.headers), json_parse=False)


@pytest.mark.parametrize("signing", ["hmac", "ed25519"])
@pytest.mark.parametrize("body", [b'{"z":1.10, "a":"<&>/"}', "数据 😀".encode(), b"\0\xff", b""])
def test_the_body_is_exact_and_standardwebhooks_verifies_it(rig, receiver, signing, body):
    endpoint = rig.endpoint(receiver.url(), signing=signing)
    reply = rig.send(endpoint, body=body, event_id="order.42/é", routing_key="réglée 100%")
    (request,) = receiver.requests
    assert (reply.outcome, reply.status_code) == (Outcome.SUCCEEDED, 200)
    assert (request.body, request.webhook_id) == (body, "order%2E42%2F%C3%A9")
    assert unquote(request.headers["outbox-routing-key"]) == "réglée 100%"
    key = verification_key(open_target(endpoint, rig.box))
    verify(endpoint, key, request)
    with pytest.raises(WebhookVerificationError):
        verify(endpoint, key, replace(request, body=body + b" "))


@pytest.mark.parametrize(
    "target",
    ["/h/a%2Fb?sp=%2Frun&sig=a%2Bb%3D", "/a/../b//c/./%7e%2f", "/x?", "/?a=b+c&&d=[1]|{2}", "/5%"],
)
def test_the_request_target_is_unchanged(rig, receiver, target):
    rig.send(receiver.url(target))
    assert receiver.requests[0].target == target


def test_only_what_cannot_be_sent_is_encoded(rig, receiver):
    rig.send(receiver.url("?q=é x%2F#fragment"))
    assert receiver.requests[0].target == "/?q=%C3%A9%20x%2F"


def test_userinfo_becomes_basic_auth_and_shows_nowhere(rig, receiver):
    login = base64.b64encode(b"user:p@ss").decode()
    receiver.respond = lambda request: (401, {}, f"bad p@ss in {request.headers['authorization']}")
    endpoint = rig.endpoint(f"http://user:p%40ss@127.0.0.1:{receiver.port}/h")
    reply = rig.send(endpoint)
    headers = receiver.requests[0].headers
    assert headers["authorization"] == f"Basic {login}"
    assert headers["host"] == f"127.0.0.1:{receiver.port}"
    assert reply.excerpt == "bad *** in ***"
    everything = f"{endpoint} {endpoint.sealed} {reply} {open_target(endpoint, rig.box)}"
    assert not any(secret in everything for secret in ("p@ss", "p%40ss", login))


def test_each_header_is_sent_once_whatever_its_case(rig, receiver):
    own = {"AUTHORIZATION": "Bearer abcdef", "user-AGENT": "shop/2"}
    forwarded = {"authorization": "x", "User-Agent": "curl", "Outbox-Routing-Key": "x", "x-a": "1"}
    rig.send(rig.endpoint(receiver.url(), headers=own), headers=forwarded, content_type="text/csv")
    rig.send(receiver.url(), headers=forwarded)
    custom, plain = (request.headers for request in receiver.requests)
    assert custom.get_all("authorization") == ["Bearer abcdef"]
    assert custom.get_all("user-agent") == ["shop/2"]
    assert custom.get_all("outbox-routing-key") == ["order.paid"]
    assert custom.get_all("content-type") == ["text/csv"]
    assert custom.get_all("x-a") == ["1"]
    assert plain.get_all("user-agent") == ["celery-mongo-outbox"]


def test_a_customers_headers_are_renamed_at_a_webhook_for_every_tenant(rig, receiver):
    own = replace(rig.endpoint(receiver.url()), tenant="bank")
    shared = replace(own, tenant="*")
    headers = {"X-Role": "admin", "x-wq-msg-id": "7"}
    for endpoint, by_tenant in (shared, True), (shared, False), (own, True):
        rig.send(endpoint, headers=headers, tenant="bank", by_tenant=by_tenant)
    names = ("x-role", "outbox-customer-x-role", "x-wq-msg-id")
    assert [[request.headers[name] for name in names] for request in receiver.requests] == [
        [None, "admin", "7"],
        ["admin", None, "7"],
        ["admin", None, "7"],
    ]


def test_no_cookie_is_kept(rig, receiver):
    receiver.respond = lambda request: (200, {"Set-Cookie": "a=b"}, "")
    for _ in range(2):
        rig.send(f"http://localhost:{receiver.port}/")
    assert [request.headers["cookie"] for request in receiver.requests] == [None, None]


@pytest.mark.parametrize("signing", ["hmac", "ed25519"])
def test_both_keys_sign_until_the_overlap_ends_by_the_given_clock(rig, receiver, signing):
    now = datetime.now(UTC)
    before = rig.endpoint(receiver.url(), signing=signing)
    old = open_target(before, rig.box)
    new = rotate(old, overlap_until=now + timedelta(seconds=60))
    after = replace(before, revision=2, sealed=rig.box.seal(before.id, new.secret))
    rig.send(before, now)
    rig.send(after, now)
    rig.send(after, now + timedelta(seconds=61))
    _, during, later = receiver.requests
    for target, request in ((old, during), (new, during), (new, later)):
        verify(after, verification_key(target), request)
    with pytest.raises(WebhookVerificationError):
        verify(after, verification_key(old), later)
    assert later.headers["webhook-timestamp"] == str(int(now.timestamp()) + 61)


def test_secrets_open_under_an_old_key_and_cost_nothing_under_a_wrong_one(make_rig, receiver):
    endpoint = make_rig(secret_key="a" * 32).endpoint(receiver.url())
    reply = make_rig(secret_key="b" * 32).send(endpoint)
    assert reply.outcome is Outcome.UNAVAILABLE
    assert "OUTBOX_OLD_SECRET_KEYS" in reply.error
    assert not receiver.requests
    rotated = make_rig(secret_key="b" * 32, old_secret_keys=["a" * 32])
    assert rotated.send(endpoint).outcome is Outcome.SUCCEEDED


def test_the_pool_does_not_limit_requests_in_flight(rig, receiver):
    all_here = threading.Barrier(150, timeout=14)
    receiver.respond = lambda request: 200 if all_here.wait() >= 0 else 500
    endpoint = rig.endpoint(receiver.url())
    assert {reply.outcome for reply in rig.send_at_once(endpoint, 150)} == {Outcome.SUCCEEDED}


@pytest.mark.parametrize("body", [b"", b"\0\xff", b"{}"])
def test_the_manuals_snippet_verifies_any_body(rig, receiver, body):
    manual = (Path(__file__).parents[3] / "docs/guides/webhooks.md").read_text()
    imports, _, *lines = re.search(r"```python\n(from standard.*?)```", manual, re.DOTALL)[
        1
    ].splitlines()
    for signing, line in zip(("hmac", "ed25519"), lines, strict=True):
        endpoint = rig.endpoint(receiver.url(), signing=signing)
        rig.send(endpoint, body=body)
        line = re.sub(r"wh\w+_\.\.\.", verification_key(open_target(endpoint, rig.box)), line)
        names = {"headers": dict(receiver.requests[-1].headers), "endpoint_id": endpoint.id}
        exec(f"{imports}\n{line}", names | {"body": body})
        with pytest.raises(WebhookVerificationError):
            exec(f"{imports}\n{line}", names | {"body": body + b" "})
