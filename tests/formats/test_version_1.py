"""A database of format version 1 opens whole."""

from standardwebhooks import Webhook

from outbox import Admin
from outbox.migration import migrate
from outbox.store import Store
from outbox.testing import drain
from recovery import MongoRecoveryStore, recover
from tests.formats.released import KEY, load_version_1
from tests.support.dispatching import SECRET

TOKEN = "obx_cadc1bdb72666250_5f3ba4f48d8afbca2083ce60d328c3698550e42dc76688c5644662f4dcfe81da"


def test_all_that_was_stored_is_read_and_all_that_was_open_is_delivered(db, settings, receiver):
    load_version_1(db)
    settings = settings.changed(secret_key=KEY)
    migrate(Store(db, settings), settings)
    admin = Admin.from_store(Store(db, settings), settings)

    assert admin.tokens.verify(TOKEN).tenant == "acme"
    (failed,) = admin.deliveries.list(status="FAILED").items
    assert [attempt.status_code for attempt in admin.deliveries.attempts(failed.id).items] == [500]
    admin.endpoints.update("hook", url=receiver.url())
    admin.deliveries.replay(failed.id)
    assert recover(MongoRecoveryStore(db, settings)).reset == 3
    sent = drain(db, secret_key=KEY, allow_networks="127.0.0.1").succeeded

    assert sorted(sent) == ["claimed", "failed", "first", "pending", "queued", "second", "started"]
    assert sent.index("first") < sent.index("second")
    for request in receiver.requests:
        body = Webhook(SECRET).verify(request.body, dict(request.headers))
        assert (body, request.headers["authorization"]) == (
            {"id": request.webhook_id},
            "Bearer stored",
        )
    statuses = {
        event["eventId"]: event["status"]
        for event in db.outbox_events.find({"exchange": {"$ne": "outbox.system"}})
    }
    assert statuses == dict.fromkeys([*sent, "done"], "DONE") | {"unrouted": "UNROUTED"}
