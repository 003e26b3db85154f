"""A real worker is killed at each boundary, and another finishes its work."""

import signal
from datetime import UTC, datetime
from typing import NamedTuple

import pytest
import redis

from tests.invariants.rig import event
from tests.support.waiting import wait_for

BODY = '{"total": 19.90}'


class Case(NamedTuple):
    endpoints: int
    # At the crash: deliveries that exist, messages in the queue, and requests that have arrived.
    left: tuple[int, int, int]
    # In the end, for each endpoint.
    requests: int
    attempts: list[str]


CASES = {
    "claim": Case(2, (0, 0, 0), 1, ["succeeded"]),
    "fan-out": Case(2, (2, 0, 0), 1, ["succeeded"]),
    "publish": Case(2, (2, 2, 0), 1, ["succeeded"]),
    "start": Case(1, (1, 0, 0), 1, ["interrupted", "succeeded"]),
    "post": Case(1, (1, 0, 1), 2, ["interrupted", "succeeded"]),
    "republish": Case(1, (1, 1, 0), 1, ["interrupted", "succeeded"]),
}


def expire_claims(rig):
    """In place of a short timeout, which a busy machine would run into by accident."""
    past = {"$set": {"claimExpiresAt": datetime(2020, 1, 1, tzinfo=UTC)}}
    for collection in (rig.events, rig.deliveries):
        collection.update_many({"status": "CLAIMED"}, past)


@pytest.mark.parametrize("boundary", CASES)
def test_a_crash_after_the(boundary, make_rig, stack, receiver, redis_url):
    case, rig = CASES[boundary], make_rig()
    queue = rig.settings.queue_name("deliver")
    paths = [f"/{number}" for number in range(case.endpoints)]
    for path in paths:
        rig.admin.endpoints.add(f"endpoint-{path[1:]}", receiver.url(path), keys=["order.*"])
    rig.events.insert_one(event("evt_1", payload=BODY))
    if boundary == "republish":
        rig.dispatch()
        assert rig.start(rig.broker.take())
        expire_claims(rig)
    stack.env |= {"OUTBOX_LEASE_TIME": "2", "OUTBOX_CLAIM_TIMEOUT": "5m"}
    # A victim that took its own message would race with its death.
    options = ["--exclude-queues", queue] if case.left[1] else []

    stack.beat()
    victim = stack.fork(
        *("celery", "-A", "tasks", "worker", *options),
        OUTBOX_HANDLERS="tests.invariants.crashing",
        CRASH_AT=boundary,
    )

    wait_for(lambda: not victim.running, 120, "the crash")
    assert victim.returncode == -signal.SIGKILL
    with redis.Redis.from_url(redis_url) as broker:
        left = (rig.deliveries.count_documents({}), broker.llen(queue), len(receiver.requests))
        assert left == case.left
        assert rig.statuses()["evt_1"] in ("CLAIMED", "ROUTED")

        expire_claims(rig)
        survivor = stack.worker()
        wait_for(lambda: rig.statuses() == {"evt_1": "DONE"} and not broker.llen(queue), 120)
    survivor.stop()  # so that a late duplicate would have arrived by now

    assert sorted(request.path for request in receiver.requests) == sorted(paths * case.requests)
    assert {(r.webhook_id, r.body.decode()) for r in receiver.requests} == {("evt_1", BODY)}
    attempts = [row["outcome"] for row in rig.attempts.find(sort=[("_id", 1)])]
    assert attempts == case.attempts * case.endpoints
    ends = [
        (row["status"], row["attempts"], row.get("failures", 0), row.get("crashes", 0))
        for row in rig.deliveries.find()
    ]
    crashes = case.attempts.count("interrupted")
    assert ends == [("DONE", len(case.attempts), 0, crashes)] * case.endpoints
