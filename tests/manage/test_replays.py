from datetime import timedelta

import pytest
from bson import Timestamp
from pymongo.errors import AutoReconnect

from outbox import Conflict, handler
from outbox.manage import event_replays, replays
from outbox.manage.views import Replayed
from outbox.store.catalog.endpoints import Endpoints
from outbox.store.clock import ServerClock
from tests.manage.helpers import only


@pytest.fixture
def failing(admin, receiver):
    """The endpoint `a` takes every event, and fails until the test calls this."""
    receiver.respond = lambda request: 500
    admin.endpoints.add("a", receiver.url(), keys="#")
    return lambda: setattr(receiver, "respond", lambda request: 200)


def test_a_replay_shows_at_once_and_keeps_the_history(admin, drain, receiver, failing):
    admin.events.publish("k", event_id="e")
    drain()
    failed = only(admin.deliveries.list(status="FAILED", event_id="e"))
    assert (failed.reason, admin.events.get("e").status) == ("exhausted", "FAILED")
    failing()
    assert admin.deliveries.replay(failed.id).waiting == "ready"
    assert admin.events.get("e").status == "ROUTED"
    with pytest.raises(Conflict, match=r"PENDING \(ready\)"):
        admin.deliveries.replay(failed.id)
    drain()
    attempts = admin.deliveries.attempts(failed.id)
    assert [(one.number, one.status_code) for one in attempts] == [(2, 200), (1, 500)]
    assert [request.webhook_id for request in receiver.requests] == ["e", "e"]


def test_a_replay_hastens_a_retry_but_not_a_scheduled_event(admin, drain, failing):
    admin.events.publish("retry")
    admin.events.publish("later", not_before=timedelta(hours=1))
    drain(max_attempts=5, retry_initial=3600, retry_max=3600)
    waiting = {one.waiting: one.id for one in admin.deliveries.list()}
    with pytest.raises(Conflict, match="not_before"):
        admin.deliveries.replay(waiting["not_before"])
    failing()
    admin.deliveries.replay(waiting["retry"])
    drain()
    assert only(admin.deliveries.list(status="DONE")).id == waiting["retry"]


def test_a_bulk_replay_has_no_cap_and_keeps_to_its_filter(
    admin, drain, receiver, failing, monkeypatch
):
    monkeypatch.setattr(replays, "MAX_LIMIT", 3)
    admin.endpoints.add("b", receiver.url("/b"), keys="#")
    admin.events.publish("too.early")
    drain()
    for number in range(8):
        admin.events.publish("k", number, ordering_key="one")
        if number in (4, 7):
            drain()
    since = min(event.received_at for event in admin.events.list(routing_key="k"))
    failing()
    before, totals = len(receiver.requests), []

    def deliver_meanwhile(total):
        totals.append(total)
        drain()

    result = admin.deliveries.replay_matching(endpoint="a", since=since, progress=deliver_meanwhile)
    assert (result, totals) == (Replayed(8), [Replayed(3), Replayed(6), Replayed(8)])
    assert [(r.path, r.json()) for r in receiver.requests[before:]] == [("/", n) for n in range(8)]
    assert admin.deliveries.replay_matching() == Replayed(10, 0)


def test_repeating_a_transactional_handler_needs_force(admin, drain):
    calls = []
    handler("ledger", keys="#", transactional=True)(lambda event, session: calls.append(1))
    admin.events.publish("k", event_id="e")
    drain()
    done = only(admin.deliveries.list())
    for repeat in (
        lambda **force: admin.deliveries.replay(done.id, **force),
        lambda **force: admin.events.replay("e", **force),
        lambda **force: admin.deliveries.replay_matching(status="DONE", endpoint="ledger", **force),
    ):
        with pytest.raises(Conflict, match="force"):
            repeat()
        assert admin.deliveries.get(done.id).status == "DONE"
        repeat(force=True)
        drain()
    assert len(calls) == 4
    assert admin.deliveries.replay_matching(status="DONE") == Replayed(0, skipped=1)
    admin.endpoints.delete("ledger")
    with pytest.raises(Conflict, match="deleted"):
        admin.deliveries.replay(done.id, force=True)


def test_replaying_a_failed_event_leaves_its_done_deliveries(admin, drain, receiver):
    receiver.respond = lambda request: 500 if request.path == "/bad" else 200
    for name in ("good", "bad"):
        admin.endpoints.add(name, receiver.url(f"/{name}"), keys="#")
    admin.events.publish("k", event_id="e")
    drain()
    assert admin.events.replay("e") == Replayed(1)
    drain()
    assert sorted(request.path for request in receiver.requests) == ["/bad", "/bad", "/good"]


def test_unrouted_events_take_todays_bindings(admin, drain, receiver, monkeypatch):
    monkeypatch.setattr(event_replays, "MAX_LIMIT", 2)
    acme = admin.for_tenant("acme")
    for number in range(5):
        admin.events.publish("k", number, ordering_key="one")
        acme.events.publish("k", number)
    admin.events.publish("other", "-1", event_id="other")
    drain()
    assert admin.events.replay_unrouted(progress=lambda total: drain()) == Replayed(6)
    admin.endpoints.add("a", receiver.url(), keys="#")
    assert admin.events.replay_unrouted(routing_key="k", progress=lambda _: drain()) == Replayed(5)
    assert admin.events.replay("other") == Replayed(1)
    drain()
    assert [request.json() for request in receiver.requests] == [0, 1, 2, 3, 4, -1]
    assert {event.status for event in acme.events.list()} == {"UNROUTED"}


def test_unrouted_events_are_reopened_in_their_keys_order(admin, db, drain, receiver, monkeypatch):
    monkeypatch.setattr(event_replays, "MAX_LIMIT", 2)
    raw = {"routingKey": "k", "orderingKey": "one", "seq": Timestamp(0, 0)}
    for numbers in (range(5), range(5, 8)):
        for number in numbers:
            db.outbox_events.insert_one({"_id": -number, "payload": str(number)} | raw)
        drain()
    admin.endpoints.add("a", receiver.url(), keys="#")
    reopening = [{"$match": {"updateDescription.updatedFields.status": "PENDING"}}]
    with db.outbox_events.watch(reopening) as changes:
        assert admin.events.replay_unrouted(progress=lambda _: drain()) == Replayed(8)
        assert [-next(changes)["documentKey"]["_id"] for _ in range(8)] == list(range(8))
    assert [request.json() for request in receiver.requests] == list(range(8))


@pytest.mark.parametrize("status", ["FAILED", "UNROUTED"])
def test_a_bulk_replay_keeps_the_order_of_events_that_were_claimed_out_of_turn(
    admin, db, drain, receiver, monkeypatch, status
):
    for module in (replays, event_replays):
        monkeypatch.setattr(module, "MAX_LIMIT", 2)
    receiver.respond = lambda request: 500
    admin.endpoints.add("a", receiver.url(), keys="k" if status == "FAILED" else "other")
    for seq in (3, 4, 1, 2, 0):  # Each is claimed alone, so their times of receipt are like this.
        event = {"routingKey": "k", "orderingKey": "one", "seq": seq, "payload": str(seq)}
        db.outbox_events.insert_one(event)
        drain(breaker_threshold=10)
    receiver.respond = lambda request: 200
    admin.endpoints.update("a", keys="k")
    before = len(receiver.requests)
    replay = {"FAILED": admin.deliveries.replay_matching, "UNROUTED": admin.events.replay_unrouted}
    assert replay[status](progress=lambda _: drain()) == Replayed(5)
    assert [request.json() for request in receiver.requests[before:]] == [0, 1, 2, 3, 4]


def test_cancel_ends_a_waiting_delivery_once(admin, drain, receiver, failing):
    admin.endpoints.pause("a")
    admin.events.publish("k", event_id="e")
    drain()
    cancelled = admin.deliveries.cancel(only(admin.deliveries.list()).id)
    assert (cancelled.reason, admin.events.get("e").status) == ("cancelled", "FAILED")
    with pytest.raises(Conflict, match="FAILED"):
        admin.deliveries.cancel(cancelled.id)
    admin.endpoints.resume("a")
    drain()
    assert not receiver.requests


@pytest.mark.parametrize(
    ("act", "arrive"),
    [
        (lambda admin, head: admin.deliveries.replay(head), [1, 2]),
        (lambda admin, head: admin.deliveries.cancel(head), [2]),
        (lambda admin, head: admin.endpoints.update("a", block_on_failure=False), [2]),
    ],
)
def test_a_blocked_key_waits_for_an_operator(admin, drain, receiver, failing, act, arrive):
    admin.endpoints.update("a", block_on_failure=True)
    for number in (1, 2):
        admin.events.publish("k", number, ordering_key="order:42")
    drain()
    head = only(admin.deliveries.list(status="FAILED"))
    behind = only(admin.deliveries.list(status="PENDING"))
    assert (head.blocks_key, behind.waiting, behind.ordering_key) == (
        True,
        "behind_key",
        "order:42",
    )
    failing()
    act(admin, head.id)
    drain()
    assert [request.json() for request in receiver.requests[1:]] == arrive


def test_a_delete_that_stops_half_way_strands_no_blocked_key(
    admin, settings, drain, failing, monkeypatch
):
    admin.endpoints.update("a", block_on_failure=True)
    for number in (1, 2, 3):
        admin.events.publish("k", number, ordering_key="order:42")
    drain()
    delete = Endpoints.delete

    def delete_and_stop(catalog, endpoint_id):
        delete(catalog, endpoint_id)
        raise AutoReconnect("no primary")

    monkeypatch.setattr(Endpoints, "delete", delete_and_stop)
    with pytest.raises(AutoReconnect):
        admin.endpoints.delete("a")
    later = timedelta(seconds=4 * settings.mongo_timeout)
    estimate = ServerClock.estimate
    monkeypatch.setattr(ServerClock, "estimate", lambda clock: estimate(clock) + later)
    drain()
    assert [event.status for event in admin.events.list(routing_key="k")] == ["FAILED"] * 3
