"""Enqueued tasks as an operator sees them: in Python, the CLI, the dashboard and the metrics."""

from contextlib import suppress

import pytest
from celery import Celery, chord, group

from outbox import Conflict, Forbidden, InvalidEvent, InvalidInput, NotFound, Outbox
from outbox.celery import install, transaction
from outbox.manage import erasure
from tests.cli.conftest import Command
from tests.dashboard.visitor import Visitor
from tests.manage.test_erasure import TEXT, traces
from tests.support.celery_state import celery_state  # noqa: F401
from tests.web.conftest import serve  # noqa: F401
from tests.web.server import ADMIN_TOKEN, ok


@pytest.fixture
def broken():
    return {"<b>"}


@pytest.fixture
def step(celery_state, redis_url, broken):  # noqa: F811
    with Celery("shop", broker=redis_url, backend=redis_url) as app:
        install(app)

        @app.task(name="step", shared=False, autoretry_for=(OSError,), default_retry_delay=3600)
        def step(name):
            if name in broken:
                raise (OSError if name == "retrying" else KeyError)(name)

        yield step


def listed(admin, **filters):
    ids, cursor = [], None
    while (page := admin.tasks.list(cursor=cursor, limit=2, **filters)).next_cursor:
        ids, cursor = ids + [one.id for one in page], page.next_cursor
    return sorted(ids + [one.id for one in page])


def test_each_state_is_listed_before_and_after_routing(db, admin, outbox, drain, step, broken):
    broken.add("retrying")
    fine, failed, retrying, early = (
        outbox.enqueue(step.s(name)) for name in ("fine", "<b>", "retrying", "early")
    )
    later, late = (outbox.enqueue(step.s("later").set(countdown=3600)) for _ in range(2))
    outbox.publish("step")
    Outbox(db, tenant="acme").enqueue(step.s("theirs"))
    assert admin.tasks.cancel(early).state == "cancelled"
    assert listed(admin, state="waiting") == sorted([fine, failed, retrying])
    assert listed(admin, state="scheduled") == sorted([later, late])

    drain()
    admin.tasks.cancel(late)
    unrouted = outbox.enqueue(step.s("unrouted"))
    for state, ids in {
        "succeeded": [fine],
        "failed": [failed],
        "scheduled": [retrying, later],
        "cancelled": [early, late],
        "waiting": [unrouted],
        "running": [],
    }.items():
        assert listed(admin, state=state, name="step") == sorted(ids)
        assert all(admin.tasks.get(one).state == state for one in ids)
    assert (len(listed(admin)), len(listed(admin.for_tenant("*")))) == (7, 8)
    assert listed(admin, name="other") == []
    (counts,) = admin.tasks.counts()
    assert (counts.waiting, counts.scheduled, counts.failed, counts.cancelled) == (1, 2, 1, 2)

    broken.clear()
    for one in (failed, retrying, early):
        assert admin.tasks.retry(one).state == "waiting"
    drain()
    task = admin.tasks.get(failed)
    assert (task.state, task.attempts, task.error) == ("succeeded", 2, None)
    assert "KeyError" in task.history[1].response
    assert [admin.tasks.get(one).state for one in (retrying, early)] == ["succeeded"] * 2
    for action in (admin.tasks.retry, admin.tasks.cancel):
        with pytest.raises(Conflict, match="succeeded"):
            action(fine)
    with pytest.raises(NotFound):
        admin.for_tenant("acme").tasks.get(fine)
    with pytest.raises(InvalidInput, match="scheduled"):
        admin.tasks.list(state="DONE")


def test_the_id_of_a_canvas_stands_for_all_its_steps(admin, outbox, drain, step, broken):
    chain = outbox.enqueue(step.si("a") | step.si("<b>") | step.si("c"))
    both = outbox.enqueue(group(step.s("a"), step.s("b").set(countdown=3600)))
    drain()
    assert [one.state for one in admin.tasks.get(chain).steps] == ["succeeded", "failed"]
    assert [one.state for one in admin.tasks.cancel(both).steps] == ["succeeded", "cancelled"]

    broken.clear()
    admin.tasks.retry(chain)
    drain()
    assert [one.state for one in admin.tasks.get(chain).steps] == ["succeeded"] * 3
    assert admin.tasks.get(chain).state == "succeeded"


def test_a_chord_that_its_backend_lost_has_not_succeeded(admin, outbox, drain, step):
    lost = outbox.enqueue(chord([step.s("a"), step.s("b")], step.si("c")))
    step.backend.client.flushdb()
    drain()
    task = admin.tasks.get(lost)
    assert (task.state, [one.state for one in task.steps]) == ("waiting", ["succeeded"] * 2)


def test_a_pause_holds_on_every_queue(admin, outbox, drain, step):
    admin.tasks.pause("step")
    outbox.enqueue(step.s("a")), outbox.enqueue(step.s("b").set(queue="new"))
    assert (drain().succeeded, admin.tasks.counts()[0].paused) == ((), True)
    admin.tasks.resume("step")
    assert len(drain().succeeded) == 2


def test_a_pause_makes_no_endpoint_before_its_audit_entry(admin, db, store, monkeypatch):
    monkeypatch.setattr(store.audit_log, "insert", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        admin.tasks.pause("step")
    assert db.outbox_endpoints.count_documents({}) == 0


@pytest.mark.parametrize("what", ["payload", "tenant"])
def test_an_erasure_removes_the_result_that_a_task_committed(db, admin, drain, step, what):
    @step.app.task(name="book", shared=False)
    def book(name):
        with transaction(db.client):
            return name

    task_id, acme = Outbox(db, tenant="acme").enqueue(book.s(TEXT)), admin.for_tenant("acme")
    drain()
    assert "outbox_attempts" in traces(db)
    if what == "payload":
        acme.events.erase_payload(task_id)
    else:
        admin.tenants.erase("acme")
    assert traces(db) == set()


def test_erasing_a_chain_erases_every_step(db, admin, outbox, drain, step):
    task_id = outbox.enqueue(step.si(TEXT) | step.si(TEXT))
    drain()
    assert db.outbox_events.count_documents({"payload": {"$exists": True}}) == 2
    admin.events.erase_payload(task_id)
    assert db.outbox_events.count_documents({"payload": {"$exists": True}}) == 0


def test_neither_a_decoy_nor_a_step_stored_meanwhile_escapes_an_erasure(
    db, admin, step, monkeypatch
):
    acme, erase = admin.for_tenant("acme"), erasure.erase_payloads
    task_id = Outbox(db, tenant="acme").enqueue(step.si(TEXT) | step.si(TEXT))
    following = db.outbox_events.find_one({}, {"_id": 0}) | {"eventId": f"{task_id}:next"}
    acme.restricted().events.publish("k", "decoy", event_id=task_id)

    def erase_while_a_step_ends(*arguments):
        monkeypatch.setattr(erasure, "erase_payloads", erase)
        db.outbox_events.insert_one(following)
        return erase(*arguments)

    monkeypatch.setattr(erasure, "erase_payloads", erase_while_a_step_ends)
    acme.events.erase_payload(task_id)
    assert db.outbox_events.distinct("payload") == ["decoy"]


def test_a_token_cannot_take_the_id_of_a_task_or_a_notice(admin, outbox, drain, step):
    """The first event under an id wins, so that would keep the real one from being stored."""
    outbox.enqueue(step.si("a") | step.si("<b>"), event_id="invoice-7")
    outbox.enqueue(step.s("a").set(task_id="own"))
    drain()
    events = admin.events.list().items
    assert sorted(one.routing_key for one in events) == ["outbox.delivery.failed", *["step"] * 3]
    for event in events:
        with pytest.raises(InvalidEvent, match="reserved"):
            admin.restricted().events.publish("k", event_id=event.event_id)
    assert not admin.restricted().events.publish("k", event_id="outbox-order-7").duplicate


def test_a_tenants_bulk_replay_takes_its_untracked_tasks(admin, outbox, drain, step, monkeypatch):
    outbox.enqueue(step.s("a"), track=False)
    monkeypatch.setattr(step.app, "producer_or_acquire", lambda: 1 / 0)
    drain(max_attempts=1)
    assert admin.deliveries.replay_matching().replayed == 1
    assert len(admin.deliveries.list(status="PENDING").items) == 1


def test_a_token_sees_no_delivery_to_a_queue_that_is_newer_than_its_filter(
    admin, store, outbox, drain, step, monkeypatch
):
    outbox.enqueue(step.s("a"))
    drain()
    monkeypatch.setattr(type(store.tenants), "hidden_endpoint_ids", lambda _: frozenset())
    assert len(admin.deliveries.list().items) == 1
    assert not admin.restricted().deliveries.list().items


def test_a_cancellation_that_meets_a_malformed_step_keeps_its_audit_entry(db, admin, outbox, step):
    task_id = outbox.enqueue(group(step.s("a"), step.s("b")))
    db.outbox_events.update_one({}, {"$set": {"payload": b"not a message"}})
    with suppress(Conflict):
        admin.tasks.cancel(task_id)
    assert [one.reason for one in admin.deliveries.list()] == ["cancelled"]
    assert admin.audit_log.list(action="task.cancelled").items


def test_no_stored_binding_lets_a_backfill_send_a_task(db, admin, outbox, drain, step, receiver):
    admin.exchanges.add("old")
    admin.endpoints.add("a", receiver.url(), source="old", keys="#")
    db.outbox_exchanges.update_one({"name": "old"}, {"$set": {"name": "outbox.tasks"}})
    db.outbox_bindings.update_one({"source": "old"}, {"$set": {"source": "outbox.tasks"}})
    outbox.enqueue(step.s("a"))
    drain()
    admin.endpoints.backfill("a")
    drain()
    assert admin.endpoints.get("a").backfill.examined == 1
    assert receiver.requests == []


def test_a_token_cannot_route_a_task_again(db, admin, outbox, drain, step):
    outbox.enqueue(step.s("a"))
    db.outbox_events.update_one({}, {"$set": {"payload": b"not a message"}})
    drain()
    (event,) = admin.events.list(status="UNROUTED").items
    with pytest.raises(Forbidden):
        admin.restricted().events.replay(ref=event.ref)
    assert admin.restricted().events.replay_unrouted().skipped == 1
    assert admin.events.replay(ref=event.ref).replayed == 1


def test_the_other_interfaces(serve, outbox_env, admin, outbox, drain, step):  # noqa: F811
    api, command = serve(), Command(outbox_env)
    failed = outbox.enqueue(step.si("a") | step.si("<b>"))
    drain()
    waiting = outbox.enqueue(step.s("a"))
    assert ok(api.get(f"tasks/{failed}"))["error"] == "KeyError: '<b>'"
    assert [one["id"] for one in ok(api.get("tasks?state=waiting"))["items"]] == [waiting]
    assert 'outbox_tasks{state="failed",task="step"} 1.0' in api.get("/metrics").text

    operator = Visitor(api.url).sign_in(ADMIN_TOKEN)
    page = operator.find(failed)
    assert "raise (OSError" in page.texts("pre")[0]
    assert "KeyError: '<b>'" in operator.open("/ui/tasks").follow("Failed").text
    assert "Paused" in operator.open("/ui/tasks").press("Pause").text
    assert "is cancelled" in operator.find(waiting).press("Cancel task").text

    assert "Traceback" in command("show", failed).stdout
    command("replay", failed), command("cancel", failed), command("task", "resume", "step")
    assert waiting in command("task", "list", "--state", "cancelled").stdout
    command("task", "retry", waiting)
    assert drain().succeeded == (waiting,)
    assert admin.tasks.get(failed).state == "cancelled"
