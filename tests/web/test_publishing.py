import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from outbox import InvalidInput
from outbox.errors import TooLarge
from outbox.local.ports import free_port, is_listening
from outbox.publishing.writer import Writer
from outbox.web import batching
from outbox.web.api.json_body import read_json
from tests.support.stack import ROOT
from tests.support.waiting import wait_for
from tests.web.server import ADMIN_TOKEN, Client, ok, problem

MIB = 1024 * 1024


def test_requests_that_wait_together_share_a_write_and_keep_their_own_answers(api, db, monkeypatch):
    sizes, submitted, release = [], [], threading.Event()
    write, submit = Writer.write, batching.Batcher.submit

    def held_write(self, drafts, session):
        sizes.append(len(drafts))
        release.wait(60)
        return write(self, drafts, session)

    def counted_submit(self, *arguments):
        submitted.append(arguments)
        return submit(self, *arguments)

    def publish(event):
        return api.using(ADMIN_TOKEN).post("events", json={"routingKey": "k"} | event)

    monkeypatch.setattr(Writer, "write", held_write)
    monkeypatch.setattr(batching.Batcher, "submit", counted_submit)
    monkeypatch.setattr(batching, "_OVERLAP_AFTER", 60)
    events = [{"eventId": "first"}, {"exchange": "absent"}, {}, *[{"eventId": "same"}] * 9]
    with ThreadPoolExecutor(13) as pool:
        first = pool.submit(publish, {"eventId": "first"})
        wait_for(lambda: sizes)
        answers = pool.map(publish, events)
        wait_for(lambda: len(submitted) == 13)
        release.set()
        repeat, absent, unnamed, *same = answers
    assert sizes == [1, 11]
    assert [ok(one, 202)["duplicate"] for one in (first.result(), repeat, unnamed)] == [
        False,
        True,
        False,
    ]
    assert "absent" in problem(absent, 404)
    assert sorted(ok(one, 202)["duplicate"] for one in same) == [False] + [True] * 8
    assert db.outbox_events.count_documents({}) == 3


def test_a_payload_is_measured_and_checked_across_the_readers_windows():
    def body(payload):
        return f'{{"payload": {payload}, "é": "{"😀" * 20_000}"}}'.encode()

    for padding in range(4060, 4100):
        payload = f'["{"x" * padding}", "\\ud83d\\ude00é", -1.5e10, false, {{"a": null}}]'
        size = len(payload.encode())
        read = read_json(body(payload), size)
        assert (read["payload"], read["é"]) == (payload, "😀" * 20_000)
        with pytest.raises(TooLarge, match=f"{size - 1:,} bytes"):
            read_json(body(payload), size - 1)
    with pytest.raises(InvalidInput, match=r"not JSON.*column 10014"):
        read_json(body(f"[{'1,' * 5000}?]"), 40_000)


@contextmanager
def memory_cap(pid, limit):
    """Kill the server once it holds more than `limit`, as a container's limit would."""
    server, done = psutil.Process(pid), threading.Event()

    def peak():
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

    def watch():
        while not done.wait(0.02):
            if peak() > limit:
                return server.kill()
        return None

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    print(f"the server's peak was {peak() // MIB} MiB")
    assert peak() < limit


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the peak from /proc")
def test_the_largest_requests_fit_in_256_mib_and_hold_nobody_up(stack, db):
    port = free_port()
    stack.env["PYTHONPATH"] = ROOT  # It is no fork then, and collects garbage as in production.
    server = stack.run("outbox", "serve", "--port", port, OUTBOX_API_TOKEN=ADMIN_TOKEN)
    server.wait_until(lambda: is_listening(port), "listen")

    def post(body, path="event-batches"):
        return Client(port, ADMIN_TOKEN).post(path, data=body, timeout=200)

    def batch(*events):
        return b'{"events": [%s]}' % b",".join(b'{"routingKey": "k", %s}' % one for one in events)

    def many(item, size):
        return b"[%s]" % b",".join([item] * (size // (len(item) + 1)))

    def stalled_upload():
        yield valid[: len(valid) // 2]
        finish_upload.wait(200)
        yield valid[len(valid) // 2 :]

    valid = batch(*[b'"payload": ' + json.dumps({"text": "x" * 1_000_000}).encode()] * 16)
    finish_upload = threading.Event()
    with memory_cap(server.pid, 256 * MIB), ThreadPoolExecutor(10) as pool:
        for body in (
            batch(b'"payload": ' + many(b"{}", 24_000_000)),
            batch(b'"headers": ' + many(b"[]", 24_000_000)),
            batch(*[b'"extra": ' + many(b"[]", 24_000)] * 1000),
            batch(b",".join(b'"%d": 0' % number for number in range(1_000_000))),
        ):
            assert "limit" in problem(post(body), 413)
        stalled = pool.submit(post, stalled_upload())
        answers = [pool.submit(post, valid) for _ in range(9)]
        wait_for(lambda: db.outbox_events.find_one({}, {"_id": 1}))
        ok(post(b'{"routingKey": "small"}', "events"), 202)
        assert not all(answer.done() for answer in answers)
        assert [len(ok(answer.result(), 202)) for answer in answers] == [16] * 9
        finish_upload.set()
        ok(stalled.result(), 202)


def test_an_idempotency_key_makes_a_repeated_request_harmless(api, db):
    event = {"routingKey": "k"}
    large = event | {"payload": "x" * 100_000}
    for key, body in (("small", event), ("large", large)):
        answers = [
            ok(api.post("events", json=body, headers={"Idempotency-Key": spelling}), 202)
            for spelling in (key, f'"{key}"')
        ]
        assert answers == [{"eventId": key, "duplicate": again} for again in (False, True)]
    for _ in range(2):
        batch = {"events": [event, event | {"eventId": "own"}, event]}
        ok(api.post("event-batches", json=batch, headers={"Idempotency-Key": "b"}), 202)
        ok(api.post("/exchange/events", headers={"x-wq-rkey": "k", "Idempotency-Key": "wq"}), 202)
    for bad, status in (("", 400), ("x" * 256, 413)):
        problem(api.post("events", json=event, headers={"Idempotency-Key": bad}), status)
    ok(api.post("events", json=event, headers={"Idempotency-Key": "€".encode()}), 202)
    ids = sorted(one["eventId"] for one in db.outbox_events.find())
    assert ids == ["b:0", "b:2", "large", "own", "small", "wq", "€"]


def test_a_customers_repeats_dedupe_on_every_route_but_not_against_the_application(api, admin, db):
    acme = admin.for_tenant("acme")
    customer, event = api.using(acme.tokens.create().token), {"routingKey": "k"}
    batch, ids = {"events": [event]}, ["b:0", "given", "key", "wq"]
    for name in ids:
        acme.events.publish("k", event_id=name)
    for again in (False, True):
        answers = [
            *ok(customer.post("event-batches", json=batch, headers={"Idempotency-Key": "b"}), 202),
            ok(customer.post("events", json=event | {"eventId": "given"}), 202),
            ok(customer.post("events", json=event, headers={"Idempotency-Key": "key"}), 202),
        ]
        assert answers == [{"eventId": f"outbox:~{name}", "duplicate": again} for name in ids[:3]]
        webhooq = customer.post("/exchange/events", headers={"x-wq-rkey": "k", "x-wq-msg-id": "wq"})
        assert (webhooq.status_code, webhooq.headers["x-wq-msg-id"]) == (202, "outbox:~wq")
    assert db.outbox_events.count_documents({}) == 2 * len(ids)
    for name in ("wq", "outbox:~wq"):
        shown = ok(customer.get(f"events/{name}"))
        assert (shown["byTenant"], shown["headers"]["x-wq-msg-id"]) == (True, "outbox:~acme:wq")


def test_a_customers_message_carries_no_secret_that_a_proxy_added(api, admin, db):
    customer = api.using(admin.for_tenant("acme").tokens.create().token)
    headers = {"x-wq-rkey": "k", "x-shop": "berlin", "Cf-Access-Client-Secret": "hush"}
    headers |= {"X-Amzn-Oidc-Data": "hush", "x-wq-proxy-secret": "hush"}
    ok(customer.post("/exchange/events", headers=headers), 202)
    stored = db.outbox_events.find_one()["headers"]
    assert stored.keys() == {"accept", "x-wq-rkey", "x-shop", "x-wq-msg-id"}


def test_no_field_has_a_default_which_would_make_it_required_in_typescript(api):
    schemas = ok(api.get("openapi.json"))["components"]["schemas"]
    fields = [field for one in schemas.values() for field in one.get("properties", {}).values()]
    assert not [field for field in fields if "default" in field]
    assert schemas["Event"]["required"] == ["routingKey"]
    assert 'By default `"events"`' in schemas["Event"]["properties"]["exchange"]["description"]
