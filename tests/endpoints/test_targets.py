import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outbox.endpoints.broker.spec import celery_target, kombu_target
from outbox.endpoints.urls import parse_webhook_url
from outbox.endpoints.webhook.request import RequestTemplate
from outbox.endpoints.webhook.spec import (
    change_webhook,
    rotate,
    verification_key,
    webhook_target,
)
from outbox.errors import InvalidInput
from outbox.security.signing import MAX_OLD_KEYS, generate_secret

URL = "https://example.com/h"
SOON = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:hunter2@example.com:8443/h", "https://***@example.com:8443/h"),
        ("https://hunter2@example.com", "https://***@example.com"),
        (URL + "?sp=%2Frun&sig=hunter2%3D", URL + "?sp=***&sig=***"),
        (URL + "?hunter2&hunter2==#hunter2", URL + "?***&***"),
        (URL + "/T0A1B2C3D/B04E5/XkQwPzLmNvRtYuHbGcJdSfAe", URL + "/***/B04E5/***"),
        (URL + "/bot123456:ABC-def/sendMessage", URL + "/***/sendMessage"),
        (URL + "/550e8400-e29b-41d4-a716-446655440000/", URL + "/***/"),
        (URL + "/hooks/catch/1234/abcdefg/key/word", URL + "/hooks/catch/1234/***/key/***"),
        (URL + "/api/v2/IncomingWebhook/order-events.php",) * 2,
        (" HTTPS://Bücher.example/h\n", "https://xn--bcher-kva.example/h"),
    ],
)
def test_the_shown_url_has_no_credential(url, shown):
    assert webhook_target(url).shown["url"] == shown


def test_a_secret_as_it_is_read_from_a_file_is_trimmed():
    secret = generate_secret()
    assert verification_key(webhook_target(URL, secret=f" {secret}\r\n")) == secret


def test_credential_headers_are_masked_on_read():
    headers = {"AUTHORIZATION": "Bearer x", "X-Api-Key": "k", "user-AGENT": "shop/2"}
    target = webhook_target(URL, headers=headers)
    assert target.shown["headers"] == headers | {"AUTHORIZATION": "***", "X-Api-Key": "***"}
    assert target.secret["headers"] == headers
    assert verification_key(target) not in f"{target} {json.dumps(target.shown)}"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"headers": {"Webhook-Signature": "hunter2"}}, "Webhook-Signature"),
        ({"headers": {"X-A": "hunter2\nX-B: 1"}}, "control character"),
        ({"headers": {"content-TYPE": "text/csv"}}, "each event"),
        ({"headers": {"X-Token": "***"}}, "mask"),
        ({"headers": {"Authorization": "Bearer ***"}}, "mask"),
        ({"url": "https://u:hunter2@example.com", "headers": {"authorization": "x"}}, "not both"),
        ({"url": "example.com/hunter2"}, "https://"),
        ({"url": "ftp://example.com"}, "https://"),
        ({"url": "https://"}, "host"),
        ({"url": "https://u:hunter2/x@example.com"}, "percent-encode"),
        ({"url": "https://example.com:99999"}, "port"),
        ({"url": "https://1.2.3.4.5"}, "host"),
        ({"url": URL + "\r\nhunter2"}, "control character"),
        ({"url": URL + "x" * 5000}, "4,096"),
        ({"url": "http://u:hunter2@0x7f.1"}, "OUTBOX_ALLOW_NETWORKS"),
        ({"url": "http://\uff11\uff12\uff17.0.0.1"}, "OUTBOX_ALLOW_NETWORKS"),
        ({"url": "http://[::1]:80"}, "OUTBOX_ALLOW_NETWORKS"),
        ({"method": "CONNECT"}, "POST"),
        ({"signing": "rsa"}, "ed25519"),
        ({"signing": "ed25519", "secret": generate_secret()}, "whsk_"),
    ],
)
def test_bad_input_is_refused_when_saved(arguments, named):
    with pytest.raises(InvalidInput, match=named) as caught:
        webhook_target(**{"url": URL} | arguments)
    assert "hunter2" not in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.sampled_from([*"a.1:@/?#[]%\\ é=&-\u2100", "0x", "::", "2606:4700::1"])))
def test_any_url_is_refused_or_can_be_sent_to_the_host_that_was_checked(pieces):
    try:
        secret = webhook_target("http://" + "".join(pieces)).secret
    except InvalidInput:
        return
    address = RequestTemplate("id", secret, ()).address
    checked = parse_webhook_url(secret["url"])
    assert (address.origin.raw_host, address.origin.user) == (checked.host, None)
    assert address.target.isascii()


def test_saving_what_was_shown_changes_nothing():
    target = webhook_target("https://u:p@example.com/?k=1", headers={"X-Token": "t", "X-A": "1"})
    assert (
        change_webhook(target, url=target.shown["url"], headers=target.shown["headers"]) == target
    )
    with pytest.raises(InvalidInput, match="whole URL"):
        change_webhook(target, url=target.shown["url"].replace("example.com", "other.example"))


def test_a_change_keeps_the_keys_and_is_guarded():
    target = rotate(webhook_target(URL, headers={"X-Token": "t", "X-A": "1"}), overlap_until=SOON)
    changed = change_webhook(target, url=URL + "2", headers={"x-token": "***"}).secret
    assert (changed["url"], changed["headers"]) == (URL + "2", {"x-token": "t"})
    assert changed["keys"] == target.secret["keys"]
    with pytest.raises(InvalidInput, match="OUTBOX_ALLOW_NETWORKS"):
        change_webhook(target, url="http://127.0.0.1/")


def test_a_second_rotation_can_shorten_an_overlap_but_not_extend_it():
    def ends(target):
        return [one["until"] - SOON.timestamp() for one in target.secret["keys"][1:]]

    once = rotate(webhook_target(URL), overlap_until=SOON)
    assert ends(rotate(once, overlap_until=SOON + timedelta(seconds=9))) == [9, 0]
    assert ends(rotate(once, overlap_until=SOON - timedelta(seconds=9))) == [-9, -9]
    assert rotate(once, secret=verification_key(once), overlap_until=SOON) == once
    for _ in range(10):
        once = rotate(once, overlap_until=SOON)
    assert len(ends(once)) == MAX_OLD_KEYS


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:hunter2@cache:6379/1", "redis://***@cache:6379/1"),
        ("redis://cache/1?password=hunter2", "redis://cache/1?***"),
        ("redis://cache/1?password=a@hunter2", "redis://***"),
        ("amqp://u:hunter2@a//;amqp://u:hunter2@b//", "amqp://***@a//;amqp://***@b//"),
    ],
)
def test_the_shown_broker_has_no_credential(url, shown):
    assert celery_target(url, "t").shown == {"broker": shown, "task": "t", "queue": "celery"}
    with pytest.raises(InvalidInput, match="mask"):
        celery_target(shown, "t")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"broker_url": "memory://"}, "transport"),
        ({"broker_url": "http://cache"}, "transport"),
        ({"broker_url": "redis://cache;memory://"}, "failover"),
        ({"broker_url": "amqp://a;amqps://b"}, "failover"),
        ({"exchange": ""}, "exchange"),
        ({"routing_key": "é" * 128}, "255"),
        ({"exchange_type": "round"}, "topic"),
        ({"exchange_type": "fanout"}, "AMQP"),
        ({"transport_options": {"a": object()}}, "JSON"),
    ],
)
def test_a_bad_broker_target_is_refused(arguments, named):
    with pytest.raises(InvalidInput, match=named):
        kombu_target(**{"broker_url": "redis://cache", "exchange": "shop"} | arguments)


def test_managing_endpoints_loads_no_sender():
    code = "import sys, outbox.cli.endpoint; print({'aiohttp', 'kombu'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
