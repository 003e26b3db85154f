import json
from datetime import timedelta
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outbox import InvalidInput, testing
from outbox.web.api.json_body import read_json
from tests.manage.helpers import BROKER, URL
from tests.web.server import ok, problem

EXACT = '{"z":1.10, "a":"<&>/\\u00e9\\ud800","1":1e3,\n "a":' + "9" * 5000 + "}"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\{}[],:é', max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["payload", "events", "a"]), inner)
    ),
    max_leaves=8,
)


def test_payloads_keep_their_exact_text(api, db):
    sent = {
        f'"payload" : {EXACT} ': EXACT,
        '"payload":12345678901234567890.10': "12345678901234567890.10",
        '"payload":false': "false",
        '"payload":"a,é\\n"': "a,é\n",
        '"payloadBase64":"AP8="': b"\x00\xff",
        '"payload":null': None,
    }
    events = [f'{{{field},"routingKey":"k"}}' for field in sent]
    for event in events:
        ok(api.post("events", data=event.encode()), 202)
    ok(api.post("event-batches", data=f'{{"events": [{" , ".join(events)}]}}'.encode()), 202)
    assert [row.get("payload") for row in db.outbox_events.find()] == [*sent.values()] * 2


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(JSON, st.sampled_from([None, 1]), st.integers(0, 60), st.sampled_from(["", *'",:]} ']))
def test_the_reader_agrees_with_the_standard_one(value, indent, at, slip):
    def same(read, expected, name=None):
        if name == "payload" and isinstance(read, str) and not isinstance(expected, str):
            return json.loads(read) == expected
        if isinstance(read, dict) and read.keys() == expected.keys():
            return all(same(read[name], expected[name], name) for name in read)
        if isinstance(read, list) and len(read) == len(expected):
            return all(map(same, read, expected))
        return read == expected

    whole = json.dumps(value, indent=indent)
    for text in (whole, whole[:at] + slip + whole[at + 1 :]):
        try:
            expected = json.loads(text)
        except ValueError:
            with pytest.raises(InvalidInput, match="not JSON"):
                read_json(text.encode())
        else:
            assert same(read_json(text.encode()), expected)


def test_publishing_is_idempotent_and_a_bad_batch_stores_nothing(api):
    first = {"routingKey": "k", "eventId": "order/42/replay é%", "payload": [1]}
    ok(api.post("events", json=first), 202)
    new = {"routingKey": "k", "eventId": 7}
    bad = api.post("event-batches", json={"events": [new, {"routingKey": "a\n"}]})
    assert "events[1]" in problem(bad, 400)
    answer = api.post("event-batches", json={"events": [first | {"payload": [2]}, new, new]})
    assert [one["duplicate"] for one in ok(answer, 202)] == [True, False, True]
    assert ok(api.get(f"events/{quote(first['eventId'], safe='')}"))["payload"] == "[1]"


def test_a_problem_says_exactly_what_was_wrong(api):
    bodies = {
        b'{"routing_key": "k"}': "routingKey: Field required; routing_key: Extra",
        b'{"routingKey": "k", "notBefore": 5}': "notBefore: give a time",
        b'{"routingKey": "k", "payload": 1, "payloadBase64": ""}': "not both",
        b'{"routingKey": "k", "payloadBase64": "!"}': "not base64",
        b'{"routingKey": "k", "payload": [NaN]}': "NaN",
        b'{"routingKey": "k", "payload": "\\ud800"}': "Unicode",
        b'{"routingKey": "k", "routingKey": "j"}': "twice",
        b'{"routingKey": "k", "tenant": "acme"}': "tenant: Extra",
        b'{"routingKey": "k", "headers": {"webhook-id": "x"}}': "set by the sender",
        b'{"routingKey": "k", "eventId": ' + b"9" * 5000 + b"}": "digits",
        b'{"routingKey": "k", "\\ud800": 1}': "string",
        b'{\n"routingKey": "k",}': "line 2",
        b'{"routingKey": "\xff"}': "UTF-8",
        b"\xff": "not JSON",
        b"": "body: Field required",
    }
    for body, words in bodies.items():
        assert words in problem(api.post("events", data=body), 400)
    assert "did you mean tenant?" in problem(api.get("events?tennant=acme"), 400)
    assert "more than once" in problem(api.get("events?tenant=a&tenant=b"), 400)
    assert "no body" in problem(api.post("event-replays/e", json={"force": True}), 400)
    wrong = api.post("endpoints", json={"name": "a", "url": URL, "secret": ["hunter2"]})
    assert wrong.json()["errors"][0]["field"] == "secret"
    assert "hunter2" not in wrong.text
    problem(api.get("/nowhere/at/all"), 404)
    problem(api.get("/docs"), 404)
    assert problem(api.put("bindings"), 405) == "this path takes GET, POST, DELETE"
    assert problem(api.put("events/e/payload"), 405) == "this path takes GET, DELETE"
    assert ok(api.get("events"))["items"] == []


def test_an_endpoints_life(api, admin):
    new = {"name": "a", "url": URL, "keys": ["order.*"], "rateLimit": 5}
    created = ok(api.post("endpoints", json=new), 201)
    assert created.pop("secret") == ok(api.get("endpoints/a/secret"))["secret"]
    assert created == ok(api.get("endpoints/a")) == admin.endpoints.get("a").as_json()
    problem(api.post("endpoints", json=new), 409)
    assert ok(api.patch("endpoints/a", json={"maxConcurrency": 2}))["rateLimit"] == 5
    assert ok(api.patch("endpoints/a", json={"rateLimit": None}))["rateLimit"] is None
    assert ok(api.post("endpoints/a/pause"))["state"] == "paused"
    assert ok(api.post("endpoints/a/resume"))["state"] == "active"
    assert ok(api.post("endpoints/a/rotate-secret"))["secret"] == admin.endpoints.secret("a")
    ok(api.delete("bindings", params={"key": "order.*", "endpoint": "a"}), 204)
    ok(api.delete("endpoints/a"), 204)
    for kind, route in (("celery", {"task": "shop.book"}), ("kombu", {"exchange": "orders"})):
        new = {"name": kind, "kind": kind, "brokerUrl": BROKER} | route
        assert ok(api.post("endpoints", json=new), 201)["target"].items() >= route.items()


def test_finding_replaying_and_cancelling(api, admin, db, settings, receiver):
    receiver.respond = lambda request: (500, {}, "$5 fee")
    admin.endpoints.add("a", receiver.url(), keys="k")
    for number in range(3):
        admin.events.publish("k", event_id=f"e/{number}")
    admin.events.publish("lost", event_id="lost", expires_at=timedelta(days=1))
    testing.drain(db, **settings.given | {"max_attempts": 1})

    wanted = {"status": "FAILED", "endpoint": "a", "since": "2020-01-01T00:00:00+01:00", "limit": 2}
    first = ok(api.get("deliveries", params=wanted))
    last = ok(api.get("deliveries", params=wanted | {"cursor": first["nextCursor"]}))
    assert (len(first["items"]), len(last["items"]), last["nextCursor"]) == (2, 1, None)
    path = f"deliveries/{last['items'][0]['id']}"
    assert ok(api.get(f"{path}/attempts"))["items"][0]["response"] == "$5 fee"
    assert ok(api.post(f"{path}/replay"))["status"] == "PENDING"
    assert ok(api.post(f"{path}/cancel"))["reason"] == "cancelled"
    problem(api.post(f"{path}/cancel"), 409)
    assert ok(api.post("delivery-replays", json={"endpoint": "a"}))["replayed"] == 2
    replay = f"event-replays/{quote(last['items'][0]['eventId'], safe='')}"
    problem(api.post(replay), 409)
    assert ok(api.post(f"{replay}?includeCancelled=true")) == {"replayed": 1, "skipped": 0}
    ok(api.post(f"{path}/cancel"))
    assert ok(api.post("delivery-replays", json={"includeCancelled": True}))["replayed"] == 1
    assert ok(api.post("event-replays", json={"routingKey": "lost"}))["replayed"] == 1
    (lost,) = ok(api.get("events?status=PENDING&routingKey=lost"))["items"]
    assert ok(api.get(f"event-documents/{lost['ref']}")) == admin.events.get("lost").as_json()


def test_an_events_credentials_are_masked(api):
    secret = dict.fromkeys(("Authorization", "X-Shop-Token", "X-Client-Secret"), "hunter2")
    plain = {"x-source": "shop", "x-wq-rkey": "k"}
    ok(api.post("events", json={"routingKey": "k", "eventId": "e", "headers": secret | plain}), 202)
    assert ok(api.get("events/e"))["headers"] == dict.fromkeys(secret, "***") | plain
    export = api.get("tenants/default/export").text
    assert "hunter2" not in export
    assert [json.loads(line)["type"] for line in export.splitlines()][-2:] == ["event", "end"]
