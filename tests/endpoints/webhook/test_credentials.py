"""OAuth2, client certificates and the legacy signature, on loopback servers."""

import base64
import hmac
import itertools
import json
import ssl
from contextlib import suppress
from urllib.parse import parse_qsl

import bson
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from standardwebhooks import Webhook

from outbox import InvalidInput
from outbox.endpoints.webhook import connections, oauth2
from outbox.model.reply import Outcome
from tests.support.dispatching import SECRET
from tests.support.wire import OK, as_proxy, local_tls, raw_server, says


@pytest.fixture
def stored(admin, store):
    """Saves a webhook, and returns it as a worker reads it."""
    names = (f"hook-{number}" for number in itertools.count())

    def add(url, **options):
        added = admin.endpoints.add(next(names), url, secret=SECRET, **options)
        return store.endpoints.load([added.id])[added.id]

    return add


@pytest.fixture
def rig(make_rig, settings):
    return make_rig(secret_key=settings.secret_key)


def test_a_token_server_cannot_test_guesses_at_the_receivers_credentials(rig, stored, receiver):
    login = Issuer(receiver).option
    receiver.respond = lambda request: (400, {}, json.dumps({"error": "opens"}))
    endpoint = stored(receiver.url(), headers={"X-Api-Key": "opensesame"}, oauth2=login)
    assert "opens" in rig.send(endpoint).error


class Issuer:
    """Gives out tokens at /token of the receiver, whose other paths take only the newest."""

    def __init__(self, receiver, **answer):
        self.issued, self.answer, self.receiver = 0, answer, receiver
        self.option = {
            "token_url": receiver.url("/token"),
            "client_id": "shop",
            "client_secret": "hunter2 &",
        }
        receiver.respond = self

    def __call__(self, request):
        if request.path == "/token":
            self.issued += 1
            return 200, {}, json.dumps({"access_token": f"token-{self.issued}"} | self.answer)
        given = request.headers["authorization"]
        return 200 if given == f"Bearer token-{self.issued}" else (401, {}, f"bad {given}")


def test_one_token_serves_many_deliveries_and_is_renewed_after_a_401(rig, stored, receiver):
    issuer = Issuer(receiver, expires_in="3600")
    endpoint = stored(receiver.url(), oauth2=issuer.option | {"scope": "a b", "audience": "api"})
    assert {reply.outcome for reply in rig.send_at_once(endpoint, 20)} == {Outcome.SUCCEEDED}
    assert issuer.issued == 1
    asked = receiver.requests[0]
    assert (
        asked.headers["authorization"] == "Basic " + base64.b64encode(b"shop:hunter2+%26").decode()
    )
    form = {"grant_type": "client_credentials", "scope": "a b", "audience": "api"}
    assert dict(parse_qsl(asked.body.decode())) == form
    issuer.issued += 1  # revokes the token
    assert rig.send(endpoint).error == "HTTP 401: bad Bearer ***"
    assert {reply.outcome for reply in rig.send_at_once(endpoint, 5)} == {Outcome.SUCCEEDED}
    assert issuer.issued == 3


def test_an_expired_token_is_renewed_before_it_is_sent(rig, stored, receiver):
    issuer = Issuer(receiver, expires_in=0)
    endpoint = stored(receiver.url(), oauth2=issuer.option)
    assert [rig.send(endpoint).status_code for _ in range(2)] == [200, 200]
    assert issuer.issued == 2


def test_a_server_that_wants_the_login_in_the_form_gets_it_there(rig, stored, receiver):
    issuer = Issuer(receiver, expires_in=0)
    receiver.respond = lambda r: (
        401 if r.path == "/token" and b"hunter2" not in r.body else issuer(r)
    )
    endpoint = stored(receiver.url("/h"), oauth2=issuer.option)
    assert [rig.send(endpoint).status_code for _ in range(2)] == [200, 200]
    assert [one.path for one in receiver.requests] == ["/token", "/token", "/h", "/token", "/h"]


@pytest.mark.parametrize(("status", "answer"), [(403, {}), (400, {}), (403, {"expires_in": 999})])
def test_the_retry_after_a_refusal_has_a_fresh_token(
    admin, outbox, add_endpoint, drain, receiver, status, answer
):
    issuer = Issuer(receiver, **answer)
    receiver.respond = lambda r: status if "token-1" in r.headers["authorization"] else issuer(r)
    params = {"resource": ["urn:a", "urn:b"], "grant_type": "account_credentials"}
    add_endpoint(oauth2=issuer.option | {"params": params}, retry_schedule=[0])
    outbox.publish("order.paid", {})
    drain()
    sent = [one.headers["authorization"] for one in receiver.requests if one.path == "/hook"]
    assert sent == ["Bearer token-1", "Bearer token-2"]
    asked = b"grant_type=account_credentials&resource=urn%3Aa&resource=urn%3Ab"
    assert receiver.requests[0].body == asked
    assert [one.status for one in admin.deliveries.list()] == ["DONE"]


@pytest.mark.parametrize("refusal", [401, (200, {}, '{"error": "invalid_client"}')], ids=str)
def test_a_server_that_answers_201_and_does_not_decode_the_login(rig, stored, receiver, refusal):
    issuer, login = Issuer(receiver), "Basic " + base64.b64encode(b"shop:hunter2 &").decode()

    def respond(request):
        if request.path != "/token":
            return issuer(request)
        return (201, *issuer(request)[1:]) if request.headers["authorization"] == login else refusal

    receiver.respond = respond
    assert rig.send(stored(receiver.url(), oauth2=issuer.option)).outcome is Outcome.SUCCEEDED


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((401, {}, '{"error": "invalid_client hunter2 &"}'), "HTTP 401 invalid_client ***"),
        ((200, {}, '{"access_token": "a\\r\\nb: c"}'), "access_token"),
        ((200, {}, " " * oauth2.MAX_ANSWER_BYTES + '{"access_token": "a"}'), "access_token"),
        ((302, {"Location": "/elsewhere"}, ""), "HTTP 302"),
        ((200, {}, '{"error": "invalid_code"}'), "HTTP 200 invalid_code"),
        ((400, {}, '{"error": "a", "error_description": "No scope b"}'), "400 a: No scope b"),
        ((403, {}, '{"message": "Forbidden host"}'), "HTTP 403 Forbidden host"),
        ((502, {}, "no healthy\nupstream"), "HTTP 502 no healthy upstream"),
        ((401, {}, "bad c2hvcDpodW50ZXIyICY= hunter2+%26"), "HTTP 401 bad *** ***"),
    ],
    ids=range(9),
)
def test_without_a_token_nothing_is_sent(rig, stored, receiver, answer, said):
    endpoint = stored(receiver.url("/h"), oauth2=Issuer(receiver).option)
    receiver.respond = lambda request: answer
    reply = rig.send(endpoint)
    assert (reply.outcome, said in reply.detail) == (Outcome.FAILED, True), reply
    assert reply.summary.startswith("no OAuth2 token")
    assert {request.path for request in receiver.requests} == {"/token"}


def test_the_token_url_is_behind_the_address_guard(make_rig, settings, stored, receiver):
    option = Issuer(receiver).option | {"token_url": f"http://localhost:{receiver.port}/token"}
    guarded = make_rig(secret_key=settings.secret_key, allow_networks=())
    reply = guarded.send(stored(receiver.url(), oauth2=option))
    assert reply.summary == "no OAuth2 token: address refused (see OUTBOX_ALLOW_NETWORKS)"
    assert receiver.requests == []
    with pytest.raises(InvalidInput, match="OUTBOX_ALLOW_NETWORKS"):
        stored(receiver.url(), oauth2=option | {"token_url": f"http://[::1]:{receiver.port}/"})


@pytest.fixture
def pki(tmp_path, monkeypatch):
    """A server for hooks.test that demands a client certificate, and the option that suits it."""
    monkeypatch.setattr(connections, "look_up", lambda host: ["127.0.0.1"])
    (tmp_path / "client").mkdir()
    ca_file, server = local_tls(tmp_path, "hooks.test")
    client_ca, _ = local_tls(tmp_path / "client", "shop.test")
    server.verify_mode = ssl.CERT_REQUIRED
    server.load_verify_locations(client_ca)
    both = (tmp_path / "client/server.pem").read_text()
    certificate = x509.load_pem_x509_certificate(both.encode())
    pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
    return server, {"ca": ca_file.read_text(), "client_cert": pem, "client_key": both[len(pem) :]}


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_certificate_is_presented_and_its_lack_is_named(rig, stored, pki, version):
    context, tls = pki
    context.maximum_version = version
    as_saved = {name: f"# Zoë's\r\n{pem}".replace("\n-", "\r\n-") for name, pem in tls.items()}
    with raw_server(says(OK), context) as server:
        url = f"https://hooks.test:{server.port}/"
        assert rig.send(stored(url, tls=as_saved)).outcome is Outcome.SUCCEEDED
        assert rig.send(stored(url)).summary == "TLS certificate refused"
        without = stored(url, tls={"ca": tls["ca"]})
        for body in (b"{}", b"x" * 500_000) * 5:
            assert "client certificate" in rig.send(without, body=body).error
    assert len(server.heads) == 1


def test_a_delivery_presents_its_certificate_when_asked_after_the_handshake(
    admin, outbox, drain, pki
):
    context, tls = pki
    context.post_handshake_auth = True
    clients = []

    def ask_then_answer(connection, head):
        connection.verify_client_post_handshake()
        connection.do_handshake()
        connection.settimeout(0.05)
        while not connection.getpeercert():
            with suppress(TimeoutError):
                assert connection.recv(1)
        clients.append((connection.getpeercert()["subject"][0][0][1], head))
        connection.sendall(OK)

    legacy = {"header": "X-Sig", "secret": "hunter2"}
    with raw_server(ask_then_answer, context) as server:
        url = f"https://hooks.test:{server.port}/"
        admin.endpoints.add("a", url, keys="#", tls=tls, legacy_signature=legacy, transform="new")
        outbox.publish("order.paid", {})
        drain()
    ((name, head),) = clients
    assert name == "shop.test"
    assert f"X-Sig: {hmac.digest(b'hunter2', b'new', 'sha256').hex()}" in head
    assert [one.status for one in admin.deliveries.list()] == ["DONE"]


def test_a_receiver_that_has_answered_is_not_suspected_of_wanting_a_certificate(rig, stored, pki):
    answers = iter([OK, b""])
    with raw_server(lambda connection, _: connection.sendall(next(answers)), pki[0]) as server:
        endpoint = stored(f"https://hooks.test:{server.port}/", tls=pki[1])
        replies = [rig.send(endpoint) for _ in range(2)]
    assert [reply.outcome for reply in replies] == [Outcome.SUCCEEDED, Outcome.FAILED]
    assert "certificate" not in replies[1].error


def test_a_name_with_a_final_dot_matches_through_the_proxy(make_rig, settings, stored, pki):
    context, tls = pki
    with raw_server(as_proxy) as proxy, raw_server(says(OK), context) as server:
        rig = make_rig(secret_key=settings.secret_key, proxy_url=proxy.url)
        reply = rig.send(stored(f"https://hooks.test.:{server.port}/", tls=tls))
    assert (reply.outcome, len(proxy.heads)) == (Outcome.SUCCEEDED, 1)


@pytest.mark.parametrize("encoding", ["hex", "base64"])
def test_the_legacy_signature_stands_beside_the_standard_one(rig, stored, receiver, encoding):
    legacy = {"header": "X-Sig", "secret": "clé", "encoding": encoding, "prefix": "sha256="}
    rig.send(stored(receiver.url(), legacy_signature=legacy), headers={"x-sig": "forged"})
    (request,) = receiver.requests
    mac = hmac.digest("clé".encode(), request.body, "sha256")
    text = mac.hex() if encoding == "hex" else base64.b64encode(mac).decode()
    assert request.headers.get_all("x-sig") == [f"sha256={text}"]
    Webhook(SECRET).verify(request.body, dict(request.headers))


def test_secrets_are_sealed_and_outlast_every_change(admin, db, store, rig, receiver, pki):
    issuer = Issuer(receiver)
    legacy = {"header": "X-Sig", "secret": "hunter2"}
    added = admin.endpoints.add(
        "a", receiver.url(), oauth2=issuer.option, tls=pki[1], legacy_signature=legacy
    )
    everything = bson.encode(db.outbox_endpoints.find_one()) + json.dumps(added.as_json()).encode()
    assert b"hunter2" not in everything
    assert b"PRIVATE KEY" not in everything
    shown = {name: getattr(added, name) for name in ("oauth2", "tls", "legacy_signature")}
    admin.endpoints.update("a", **shown)
    admin.endpoints.update("a", url=receiver.url("/new"), max_concurrency=2)
    admin.endpoints.rotate_secret("a")
    assert rig.send(store.endpoints.load([added.id])[added.id]).outcome is Outcome.SUCCEEDED
    assert receiver.requests[1].headers["x-sig"] == hmac.digest(b"hunter2", b"{}", "sha256").hex()
    with pytest.raises(InvalidInput, match="masked"):
        admin.endpoints.update("a", oauth2=added.oauth2 | {"tokenUrl": "http://127.0.0.1:9/token"})
    admin.endpoints.update("a", **dict.fromkeys(shown))
    assert "options" not in db.outbox_endpoints.find_one()


def test_bad_credentials_are_refused_by_their_field(admin, receiver, pki, tmp_path):
    tls, login = pki[1], Issuer(receiver).option
    other_key = (tmp_path / "server.pem").read_text()
    der = x509.load_pem_x509_certificate(tls["ca"].encode()).public_bytes(
        serialization.Encoding.DER
    )
    version_7 = ssl.DER_cert_to_PEM_cert(der.replace(b"\xa0\3\2\1\2", b"\xa0\3\2\1\7", 1))
    for options, field, said in [
        ({"tls": {"ca": version_7}}, "tls.ca", "PEM"),
        ({"tls": tls | {"ca": "hunter2"}}, "tls.ca", "PEM"),
        ({"tls": tls | {"client_key": None}}, "tls.client_key", "private key"),
        ({"tls": tls | {"client_key": other_key}}, "tls.client_key", "does not belong"),
        ({"tls": tls | {"client_cert": other_key}}, "tls.client_cert", "no private key"),
        ({"tls": {"cert": "hunter2"}}, "tls", "client_cert"),
        ({"oauth2": login | {"client_id": ""}}, "oauth2.client_id", "needs"),
        ({"oauth2": login | {"params": {"password": "hunter2"}}}, "oauth2.params", "shown"),
        ({"oauth2": login | {"params": {"subject_token": "hunter2"}}}, "oauth2.params", "shown"),
        ({"oauth2": login | {"params": {"resource": 1}}}, "oauth2.params", "text"),
        ({"oauth2": login, "headers": {"Authorization": "x"}}, "oauth2.token_url", "remove"),
        (
            {"legacy_signature": {"header": "webhook-id", "secret": "hunter2"}},
            "legacy_signature.header",
            "sender",
        ),
    ]:
        with pytest.raises(InvalidInput, match=said) as caught:
            admin.endpoints.add("a", receiver.url(), **options)
        assert (caught.value.field, "hunter2" in str(caught.value)) == (field, False)
