"""What each release really stored opens whole, and today's workers finish it."""

import json
from collections import Counter

import kombu
import pytest
from standardwebhooks import Webhook

from outbox import Admin, Outbox
from outbox.migration import convert_history, migrate
from outbox.store import Store
from tests.migration.killing import migrate_amid_kills
from tests.migration.released import RELEASES, SECRET, SLACK_PATH, load
from tests.support.stack import READY
from tests.support.waiting import wait_for

# The ids that each path must get, once. Those in one list have an ordering key.
SENT = {
    "/hook": [
        *("failed", "failed-replayed", "due-soon", "retrying-hook", "retrying-twice"),
        *("running", "claimed", "event-claimed", "pending", "raw", "new"),
        ["retrying-head", "behind-1", "behind-2"],
        ["running-head", "behind-running"],
    ],
    "/paused": ["paused-ready", "binary", "after-cancelled", ["ready-first", "ready-second"]],
    "/strict": [["failed-blocker", "blocked"]],
    "/twin": ["retrying-twice"],
    "/shared": ["retrying-shared"],
    "/own": ["retrying-own", "own"],
    "/gone": ["gone", "after-gone"],
    "/busy": ["busy", "after-busy"],
    "/legacy": ["retrying-legacy"],
    SLACK_PATH: ["retrying-chat"],
}
SENT_SINCE_0_2 = {
    "/oauth": ["oauth-ready"],
    "/shaped": ["shaped-ready"],
    "/customer": ["retrying-customer"],
    "/staff": ["retrying-staff"],
    "/late": ["unrouted"],
}
TASKS = ["single", "countdown", "first", "second", "chain-1", "chain-2", "group-1", "group-2"]
TASKS += ["chord-1", "chord-2", "chord-body"]
OPEN = {"status": {"$in": [None, "PENDING", "CLAIMED", "ROUTED"]}}


def history_of(db):
    """What docs/reference/storage.md lets users read."""
    fields = ["status", "lastError", "finishedAt", "reason", "attempts", "failures", "crashes"]
    finished = {"status": {"$in": ["DONE", "FAILED", "UNROUTED"]}}
    return [
        list(db.outbox_events.find(finished, [*fields, "eventId", "payload"]).sort("_id")),
        list(db.outbox_deliveries.find(finished, fields).sort("_id")),
        list(db.outbox_attempts.find({}, {"bucket": 0}).sort("_id")),
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_all_that_was_stored_can_be_read(release, db, settings):
    tokens = load(db, release)
    history, store = history_of(db), Store(db, settings)
    migrate(store, settings)
    convert_history(store, settings)

    assert history_of(db) == history
    for collection in (db.outbox_deliveries, db.outbox_attempts):
        assert not collection.find_one({"bucket": None})
    Store(db, settings.changed(collection_prefix="fresh_")).prepare()
    for name in db.list_collection_names(filter={"name": {"$regex": "^fresh_"}}):
        migrated = db[name.replace("fresh_", "outbox_")].index_information()
        assert migrated == db[name].index_information()
    admin = Admin.from_store(store, settings)
    assert {admin.tokens.verify(token).tenant for token in tokens.values()} == {"acme"}
    everyone = admin.for_tenant("*")
    events = everyone.events.list(limit=200).items
    assert len(events) == db.outbox_events.count_documents({})
    sizes = {event.ref: everyone.events.get(ref=event.ref).size for event in events}
    deliveries = everyone.deliveries.list(limit=200).items
    assert len(deliveries) == db.outbox_deliveries.count_documents({})
    attempts = [one for row in deliveries for one in everyone.deliveries.attempts(row.id).items]
    assert len(attempts) >= len(history[2]) > 20
    for one in deliveries:
        if one.tenant != "outbox.tasks" and "erased" not in one.event_id:
            assert db.outbox_deliveries.find_one(one.id)["size"] == sizes[one.event_ref]
    assert len(everyone.endpoints.list().items) == db.outbox_endpoints.count_documents({})
    assert admin.endpoints.get("chat").destination.endswith("/services/T0001/***")
    assert SLACK_PATH not in repr(list(db.outbox_endpoints.find()))
    assert not db.outbox_events.find_one({"headers": "erased"})
    assert admin.status.overview()


@pytest.mark.parametrize(
    ("release", "killed"), [*((one, one < "0.3") for one in RELEASES), ("0.2", False)]
)
def test_all_that_was_open_is_delivered(
    release, killed, db, settings, stack, receiver, redis_url, sqs_queue, kafka_topic
):
    """Unless the migration is killed again and again, the worker migrates by itself."""
    is_first, sqs = release == "0.1", sqs_queue()
    kafka = {"kafka": kafka_topic.servers, "topic": kafka_topic.name}
    load(db, release, receiver=receiver.url(""), broker=redis_url, sqs=sqs.url, **kafka)
    receiver.respond = lambda request: (200, {}, '{"access_token": "t", "token_type": "Bearer"}')

    def publish():
        Outbox(db).publish("hook", {"id": "new"}, event_id="new")

    publish()
    if killed:
        assert migrate_amid_kills(settings, after_kill=publish) > 3
    stack.env["OUTBOX_HANDLERS"] = "tests.migration.shop_handlers"
    with kombu.Connection(redis_url) as broker:
        bound = broker.SimpleQueue(kombu.Queue("bound", kombu.Exchange("other", "topic"), "#"))
        worker = stack.run("celery", "-A", "tests.migration.shop_app", "worker", "--pool=solo")
        stack.beat()
        worker.wait_for_log(READY)
        admin = Admin.from_store(Store(db, settings), settings)
        for endpoint in admin.endpoints.list().items:
            if endpoint.state != "active":
                admin.endpoints.resume(endpoint.name)
        admin.events.replay("failed")
        admin.events.replay("failed-blocker")

        def unfinished():
            return [one.get("eventId") for one in db.outbox_events.find(OPEN)]

        wait_for(lambda: unfinished() == ["due-next-year"], message=unfinished)
        wait_for(lambda: db.outbox_deliveries.count_documents(OPEN) == 1)
        assert (bound.qsize(), broker.default_channel.client.llen("other")) == (1, 1)

    # Release 0.1 could not erase, so its event of that name is an ordinary one.
    only_first = {"/paused": [*SENT["/paused"], "ready-erased"]}
    check_requests(receiver, SENT | (only_first if is_first else SENT_SINCE_0_2))
    effects = [("mailer", "retrying-mailer"), ("ledger", "retrying-ledger")]
    if not is_first:
        assert (len(sqs.receive()), len(kafka_topic.receive())) == (1, 1)
        effects += [("task", f"{state}-{one}") for state in ("routed", "pending") for one in TASKS]

    def seen():
        return Counter((one["by"], one["value"]) for one in db.effects.find())

    wait_for(lambda: seen() >= Counter(effects), message=lambda: str(Counter(effects) - seen()))
    assert seen() == Counter(effects)
    assert admin.events.get("expiring").status == "FAILED"
    assert "Traceback" not in worker.log


def check_requests(receiver, expected):
    sent = {}
    for request in receiver.requests:
        # The worker died after it had sent "half-done", so that one may or may not be repeated.
        if request.path == "/token" or request.webhook_id == "half-done":
            continue
        event_id = request.webhook_id.removeprefix("acme:")
        sent.setdefault(request.path, []).append(event_id)
        if event_id == "binary":
            assert request.body == b"\x00\xff" * 100
            continue
        shape = {"shaped": True} if request.path == "/shaped" else {}
        assert json.loads(request.body) == {"id": event_id} | shape
        if request.path not in ("/twin", "/legacy"):  # The outbox made their secrets.
            Webhook(SECRET).verify(request.body, dict(request.headers))
        login = {"/hook": "Bearer stored", "/oauth": "Bearer t"}.get(request.path)
        assert request.headers.get("authorization") == login
    assert sent.keys() == expected.keys()
    for path, entries in expected.items():
        lines = [entry if isinstance(entry, list) else [entry] for entry in entries]
        assert Counter(sent[path]) == Counter(one for line in lines for one in line)
        for line in lines:
            assert [one for one in sent[path] if one in line] == line
