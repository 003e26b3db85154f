"""Signatures come from each provider's own library or published example, where it has one."""

import base64
import hashlib
import hmac
import time
from datetime import UTC, datetime

import pytest
from slack_sdk.signature import SignatureVerifier
from standardwebhooks import Webhook
from stripe import WebhookSignature

from outbox import BadSignature, InvalidInput
from outbox.security.providers import Verifier
from outbox.security.signing import generate_secret

SECRET = generate_secret()
BODY = """{"id": "e1", "type": "paid", "event_id": "Ev1", "total": 19.90,
  "event": {"type": "message", "number": 7, "text": "Größe"}}""".encode()
DIGEST = hmac.digest(SECRET.encode(), BODY, "sha256")


def stripe(at):
    return {
        "Stripe-Signature": WebhookSignature.generate_signature_header(BODY.decode(), SECRET, at)
    }


def slack(at):
    signature = SignatureVerifier(SECRET).generate_signature(timestamp=str(at), body=BODY)
    return {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": str(at)}


def standard(at):
    signature = Webhook(SECRET).sign("m1", datetime.fromtimestamp(at, UTC), BODY.decode())
    return {"webhook-id": "m1", "webhook-timestamp": str(at), "webhook-signature": signature}


def shopify(_):
    signature = base64.b64encode(DIGEST).decode()
    return {
        "X-Shopify-Hmac-Sha256": signature,
        "X-Shopify-Webhook-Id": "w1",
        "X-Shopify-Topic": "orders/paid",
    }


def plain(_):
    return {"X-Sig": DIGEST.hex().upper(), "X-Kind": "paid"}


PLACES = {"header": "X-Sig", "id_from": "body:event.number", "type_from": "header:X-Kind"}


@pytest.mark.parametrize(
    ("provider", "options", "sign", "found"),
    [
        ("stripe", {}, stripe, ("e1", "paid")),
        ("slack", {}, slack, ("Ev1", "message")),
        ("standard", {}, standard, ("m1", "paid")),
        ("shopify", {}, shopify, ("w1", "orders/paid")),
        ("hmac", PLACES, plain, (("7", "paid"))),
        ("hmac", {"header": "X-Sig"}, plain, (hashlib.sha256(BODY).hexdigest(), "")),
    ],
)
def test_a_signed_request_verifies_and_an_altered_one_does_not(provider, options, sign, found):
    verifier = Verifier(provider, [generate_secret(), f"{SECRET}\n"], options)
    headers = sign(int(time.time()))
    request = verifier.verify(BODY, headers)
    assert (request.id, request.type) == found
    for body, sent in [
        (BODY + b" ", headers),
        (BODY, {}),
        *((BODY, dict.fromkeys(headers, junk)) for junk in ("", "t=,v1=", "é\udcff", "9" * 5000)),
    ]:
        with pytest.raises(BadSignature):
            verifier.verify(body, sent)
    with pytest.raises(BadSignature, match="does not match"):
        Verifier(provider, [generate_secret()], options).verify(BODY, headers)


@pytest.mark.parametrize("sign", [stripe, slack, standard])
def test_the_timestamp_is_signed_and_must_be_recent(sign):
    verifier, now = Verifier(sign.__name__, [SECRET], {}), int(time.time())
    for at in (now - 400, now + 400):
        with pytest.raises(BadSignature, match="timestamp"):
            verifier.verify(BODY, sign(at))
        renewed = {name: text.replace(str(at), str(now)) for name, text in sign(at).items()}
        with pytest.raises(BadSignature, match="does not match"):
            verifier.verify(BODY, renewed)


def test_the_start_of_a_signed_body_cannot_be_moved_into_the_id():
    now = int(time.time())
    signature = Webhook(SECRET).sign("m1", datetime.fromtimestamp(now, UTC), f"a.{now}.forged")
    moved = standard(now) | {"webhook-id": f"m1.{now}.a", "webhook-signature": signature}
    with pytest.raises(BadSignature, match="between dots"):
        Verifier("standard", [SECRET], {}).verify(b"forged", moved)


def test_a_request_cannot_have_signatures_checked_without_end():
    headers = standard(int(time.time()))
    headers["webhook-signature"] = "v1,AAAA " * 20 + headers["webhook-signature"]
    with pytest.raises(BadSignature, match="over 20 signatures"):
        Verifier("standard", [SECRET], {}).verify(BODY, headers)


def test_any_v1_signature_of_stripe_may_match_but_no_other_scheme():
    verifier, header = Verifier("stripe", [SECRET], {}), stripe(None)["Stripe-Signature"]
    assert verifier.verify(BODY, {"stripe-signature": header.replace(",", ",v1=00,v0=00,")}).id
    with pytest.raises(BadSignature):
        verifier.verify(BODY, {"stripe-signature": header.replace("v1=", "v0=")})


def test_the_example_in_the_documentation_of_github():
    verifier = Verifier("github", ["It's a Secret to Everybody"], {})
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    headers = {"X-Hub-Signature-256": signature, "X-GitHub-Delivery": "d", "X-GitHub-Event": "push"}
    request = verifier.verify(b"Hello, World!", headers)
    assert (request.id, request.type) == ("d", "push")
    with pytest.raises(BadSignature):
        verifier.verify(b"Hello, World?", headers)


@pytest.mark.parametrize(
    ("provider", "secret", "options", "named"),
    [
        ("paypal", "s", {}, "stripe, github"),
        ("github", " \n", {}, "secret"),
        ("standard", "s", {}, "whsec_"),
        ("stripe", "s", {"header": "X"}, "provider hmac"),
        ("github", "whpk_public", {}, "anyone may know"),
        ("hmac", "s", {}, "header"),
        ("hmac", "s", {"header": "X", "id_from": "id"}, "body:data.id"),
        ("hmac", "s", {"heder": "X"}, "not an option"),
    ],
)
def test_a_setup_that_cannot_work_is_refused(provider, secret, options, named):
    with pytest.raises(InvalidInput, match=named):
        Verifier(provider, [secret], options)
