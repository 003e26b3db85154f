from concurrent.futures import ThreadPoolExecutor, as_completed

from outbox.web import long_polls
from outbox.web.slots import MAX_AT_ONCE
from tests.web.server import ok, problem


def add(api, name, **options):
    body = {"name": name, "kind": "pull", "keys": ["#"], **options}
    return ok(api.post("endpoints", json=body), 201)["secret"]


def test_the_secret_opens_its_three_routes_and_nothing_else(api, admin, outbox, drain):
    acme = api.using(admin.for_tenant("acme").tokens.create().token)
    secret, _ = add(acme, "app"), add(acme, "other")
    consumer = api.using(secret)
    outbox.publish("order.paid", {"total": 1}, tenant="acme", event_id="one", ordering_key="k")
    drain()
    (message,) = ok(consumer.post("endpoints/app/receive"))["messages"]
    receipts = {"receipts": [message.pop("receipt")]}
    assert message.pop("attempt") == 1
    assert message.items() <= ok(acme.get("events/one")).items()
    assert ok(acme.post("endpoints/other/ack", json=receipts))["ended"] == 0
    assert ok(consumer.post("endpoints/app/nack", json=receipts | {"after": "1h"}))["ended"] == 1
    assert ok(consumer.post("endpoints/app/ack", json=receipts))["stale"] == receipts["receipts"]
    for refused in (consumer.post("endpoints/other/receive"), consumer.get("endpoints/app")):
        problem(refused, 401)
    problem(api.using(secret[:-4] + "0000").post("endpoints/app/receive"), 401)

    second = ok(acme.post("endpoints/app/rotate-secret"))["secret"]
    ok(consumer.post("endpoints/app/receive"))
    third = ok(acme.post("endpoints/app/rotate-secret", json={"overlap": 0}))["secret"]
    ok(api.using(third).post("endpoints/app/receive"))
    for old in (secret, second):
        problem(api.using(old).post("endpoints/app/receive"), 401)


def test_waiting_consumers_are_limited_and_hold_up_nobody(api, outbox, drain, monkeypatch):
    count = MAX_AT_ONCE + 10
    monkeypatch.setattr(long_polls, "MAX_WAITING_FOR_A_TENANT", count)
    secret = add(api, "app")

    def wait():
        return api.using(secret).post("endpoints/app/receive", json={"wait": 50, "max": 1})

    with ThreadPoolExecutor(count + 1) as threads:
        answers = as_completed([threads.submit(wait) for _ in range(count + 1)])
        assert "consumers wait" in problem(next(answers).result(), 429)
        events = [{"routingKey": "order.paid", "eventId": str(n)} for n in range(count)]
        for one in events:
            ok(api.post("events", json=one), 202)
        drain()
        got = [ok(answer.result())["messages"][0]["eventId"] for answer in answers]
    assert sorted(got) == sorted(one["eventId"] for one in events)
