"""Python functions as endpoints, and exactly-once effects."""

import asyncio
import functools
import time
from contextlib import suppress

import pytest
from pymongo.errors import DuplicateKeyError

from outbox import ConfigurationError, Conflict, NewEvent, Reject, Retry, handler, handlers
from outbox.endpoints import transactions
from recovery import MongoRecoveryStore, recover
from tests.support.dispatching import ago, attempts, count, delivery, event
from tests.support.waiting import wait_for


def balance(db):
    return (db.accounts.find_one() or {}).get("balance", 0)


def add(event, session):
    accounts = session.client.get_default_database().accounts
    update = {"$inc": {"balance": event.json()}}
    return accounts.update_one({"_id": 1}, update, upsert=True, session=session)


@pytest.fixture(params=["plain", "async"])
def ledger(request):
    """Declares a transactional handler that adds the payload to a balance, then calls `after`."""

    def declare(after=lambda event: None):
        def plain(event, session):
            add(event, session)
            after(event)

        async def awaiting(event, session):
            await add(event, session)
            after(event)

        function = plain if request.param == "plain" else awaiting
        handler("ledger", keys="#", transactional=True)(function)

    return declare


def test_plain_and_async_handlers_get_their_events(outbox, drain):
    seen = []

    @handler("plain", keys=["order.*"])
    def plain(event):
        seen.append(("plain", event.event_id, event.json(), dict(event.headers), event.attempt))

    @handler("async", keys=["*.paid", "order.paid"])
    async def awaiting(event):
        await asyncio.sleep(0)
        seen.append(("async", event.event_id))

    outbox.publish("order.paid", {"n": 1}, event_id="e", headers={"x-shop": "7"})
    outbox.publish("user.left", event_id="f")
    drain()
    assert sorted(seen) == [("async", "e"), ("plain", "e", {"n": 1}, {"x-shop": "7"}, 1)]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error", [KeyError("$5 fee"), SystemExit("$5 fee"), asyncio.CancelledError("$5 fee")], ids=repr
)
def test_whatever_a_handler_raises_is_a_failed_attempt(db, outbox, drain, error, is_async):
    numbers = []

    def plain(event):
        numbers.append(event.attempt)
        raise error

    async def awaiting(event):
        plain(event)

    handler("h", keys="#")(awaiting if is_async else plain)
    outbox.publish("a", event_id="e")
    drain(finish=True, max_attempts=2)
    assert numbers == [1, 2]
    assert event(db, "e")["lastError"] == f"{type(error).__name__}: {error}"


def test_a_handler_can_ask_for_a_retry_or_fail_for_good(db, outbox, drain):
    @handler("h", keys="#")
    def choosy(event):
        raise Retry("not yet", after="2h") if event.event_id == "later" else Reject("no such order")

    outbox.publish("a", event_id="later")
    outbox.publish("a", event_id="never")
    drain()
    later = delivery(db, "later")
    assert (later["dueAt"] - later["createdAt"]).total_seconds() == pytest.approx(7200, abs=60)
    assert event(db, "never")["status"] == "FAILED"
    assert event(db, "never")["lastError"] == "the handler rejected it: no such order"


def test_an_async_handler_that_hangs_is_cancelled(outbox, drain):
    @handler("h", keys="#")
    async def awaiting(event):
        await asyncio.Event().wait()

    outbox.publish("a")
    ((_, why),) = drain(handler_timeout=0.1).failed
    assert "OUTBOX_HANDLER_TIMEOUT" in why


@pytest.mark.parametrize("fails", [False, True])
def test_an_overdue_plain_handler_holds_its_key_and_its_retry(db, outbox, drain, caplog, fails):
    ended = []

    @handler("h", keys="#", timeout=0.1)
    def slow(event):
        is_first = (event.event_id, event.attempt) == ("slow", 1)
        if is_first:
            wait_for(lambda: "has not returned within 0.1s" in caplog.text)
            # The worker has had its turn to give the call up, and keeps the claim alive instead.
            expiry = delivery(db, "slow")["claimExpiresAt"]
            wait_for(lambda: delivery(db, "slow")["claimExpiresAt"] > expiry)
        ended.append(event.event_id)
        if is_first and fails:
            raise OSError("late")

    outbox.publish_many(NewEvent("a", event_id=id_, ordering_key="k") for id_ in ("slow", "next"))
    drain(finish=True, claim_timeout=2, request_timeout=1)
    assert ended == ["slow"] * (2 if fails else 1) + ["next"]


def test_an_async_function_behind_a_plain_wrapper_is_no_success(db, outbox, drain):
    async def work(event): ...

    handler("h", keys="#")(functools.wraps(work)(lambda event: work(event)))
    outbox.publish("a", event_id="e")
    assert drain().succeeded == ()
    assert "async def" in delivery(db, "e")["lastError"]


def test_contending_transactions_end_with_the_exact_sum(db, outbox, drain, ledger):
    ledger()
    db.accounts.insert_one({"_id": 1})
    outbox.publish_many(NewEvent("a", str(amount)) for amount in range(30))
    drain(finish=True)
    assert (balance(db), count(db.outbox_events, "DONE")) == (sum(range(30)), 30)
    assert sum(attempt["outcome"] == "succeeded" for attempt in attempts(db)) == 30


def test_the_writes_of_a_failed_attempt_are_rolled_back(db, outbox, drain, ledger):
    ledger(lambda event: 1 / (event.attempt - 1))
    outbox.publish("a", "5")
    drain(finish=True)
    assert balance(db) == 5
    assert [attempt["outcome"] for attempt in attempts(db)] == ["failed", "succeeded"]


@pytest.mark.parametrize("aborts", [2, 3])
def test_a_handler_that_keeps_aborting_its_transaction_uses_up_attempts(
    db, outbox, drain, monkeypatch, aborts
):
    monkeypatch.setattr(transactions, "_TRY_FOR_SECONDS", 0)  # as if each try were slow
    db.seen.insert_one({"_id": 1})
    tries = []

    @handler("ledger", keys="#", transactional=True)
    def careless(event, session):
        add(event, session)
        tries.append(event.attempt)
        if len(tries) <= aborts:
            with suppress(DuplicateKeyError):
                session.client[db.name].seen.insert_one({"_id": 1}, session=session)

    outbox.publish("a", "5", event_id="e")
    drain(max_attempts=1)
    assert tries == [1, 1, 1]
    if aborts == 2:
        assert (event(db, "e")["status"], balance(db)) == ("DONE", 5)
    else:
        assert (event(db, "e")["status"], balance(db)) == ("FAILED", 0)
        assert "must not catch a write's error" in event(db, "e")["lastError"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_connection_opened_during_a_rollback_costs_no_attempt(db, outbox, drain, is_async):
    clients = []

    def plain(event, session):
        clients.append(session.client)
        if len(clients) == 2:  # PyMongo marks a connection so if its member is not readable.
            for server in session.client._topology._servers.values():
                for connection in server.pool.conns:
                    connection.supports_sessions = False
        return add(event, session)

    async def awaiting(event, session):
        await plain(event, session)

    handler("ledger", keys="#", transactional=True)(awaiting if is_async else plain)
    outbox.publish_many(NewEvent("a", "5", ordering_key="k") for _ in range(3))
    drain(finish=True, max_attempts=1)
    assert (balance(db), count(db.outbox_events, "DONE")) == (15, 3)
    outcomes = [attempt["outcome"] for attempt in attempts(db)]
    assert sorted(outcomes) == ["succeeded"] * 3 + ["unavailable"]
    assert clients[2] is not clients[1]


def test_nothing_commits_once_the_claim_is_lost(db, settings, outbox, drain, ledger):
    def lose_the_claim(event):
        if event.attempt == 1:
            db.outbox_deliveries.update_one(
                {"status": "CLAIMED"}, {"$set": {"claimExpiresAt": ago(1)}}
            )
            recover(MongoRecoveryStore(db, settings))
            # As a suspect it would next run in a child process, which lacks this local handler.
            db.outbox_deliveries.update_one({}, {"$unset": {"crashes": ""}})

    ledger(lose_the_claim)
    outbox.publish("a", "5", event_id="e")
    assert len(drain().failed) == 1
    assert balance(db) == 5
    assert (event(db, "e")["status"], delivery(db, "e")["attempts"]) == ("DONE", 2)


def test_a_transaction_that_outlasts_the_claim_timeout_commits(db, outbox, drain):
    tries = []

    @handler("ledger", keys="#", transactional=True)
    def slow(event, session):
        add(event, session)
        tries.append(expiry := delivery(db, "e")["claimExpiresAt"])
        if len(tries) == 1:
            # A try counts as long after a quarter of the claim timeout. If it began late, the
            # claim is kept alive sooner than that.
            long_at = time.monotonic() + 0.6
            wait_for(
                lambda: delivery(db, "e")["claimExpiresAt"] > expiry and time.monotonic() > long_at
            )

    outbox.publish("a", "5", event_id="e")
    assert drain(claim_timeout=2, request_timeout=1).succeeded == ("e",)
    assert (balance(db), len(tries)) == (5, 2)
    assert (tries[1] - tries[0]).total_seconds() > 1.5


def test_repeating_a_done_transactional_delivery_needs_force(db, admin, outbox, drain, ledger):
    ledger()
    outbox.publish("a", "5", event_id="e")
    drain()
    with pytest.raises(Conflict, match="force"):
        admin.deliveries.replay(delivery(db, "e")["_id"])
    admin.deliveries.replay(delivery(db, "e")["_id"], force=True)
    drain()
    assert balance(db) == 10


def test_changed_keys_replace_the_declared_bindings(outbox, drain):
    def function(event): ...

    handler("h", keys=["old", "both"])(function)
    drain()
    handler("h", keys=["new", "both"])(function)
    for key in ("old", "both", "new"):
        outbox.publish(key, event_id=key)
    assert sorted(drain().succeeded) == ["both", "new"]


def test_events_wait_for_a_handler_that_no_worker_has(db, outbox, drain):
    handler("h", keys="#")(lambda event: None)
    drain()
    declared = handlers.declared.popitem()
    outbox.publish("a", event_id="e")
    drain()
    assert delivery(db, "e")["attempts"] == 0
    handlers.declared.update([declared])
    assert drain().succeeded == ("e",)


def test_mistakes_in_a_declaration_are_named(drain, add_endpoint):
    def first(event): ...

    def second(event): ...

    with pytest.raises(ConfigurationError, match=r"must take \(event, session\)"):
        handler("h", keys="#", transactional=True)(first)
    handler("hook", keys="#", tenant="default")(first)
    with pytest.raises(ConfigurationError, match="are both the handler 'hook'"):
        handler("hook", keys="#", tenant="default")(second)
    add_endpoint("hook")
    with pytest.raises(ConfigurationError, match="another kind has that name"):
        drain()
    with pytest.raises(ConfigurationError, match="OUTBOX_HANDLERS names 'no_such_module'"):
        drain(handlers="no_such_module")


def test_a_handler_takes_the_options_of_any_endpoint_until_its_code_drops_them(db, outbox, drain):
    seen = []

    async def slow(event):
        seen.append(event.json()["cents"])
        await asyncio.Event().wait()

    options = {"filter": {"cents": {"$gt": 5}}, "timeout": 1, "retry_schedule": [0.01]}
    handler("large", keys="#", **options)(slow)
    outbox.publish("a", {"cents": 1})
    outbox.publish("a", {"cents": 9}, event_id="e")
    drain(finish=True)
    assert seen == [9, 9]
    assert "within 1s (its timeout)" in event(db, "e")["lastError"]
    handler("large", keys="#")(slow)
    drain()
    assert db.outbox_endpoints.find_one({"name": "large"})["options"] == {}
    for wrong, named in [({"filtre": {}}, "no option 'filtre'"), ({"timeout": "x"}, "duration")]:
        handler("large", keys="#", **wrong)(slow)
        with pytest.raises(ConfigurationError, match=named):
            drain()
