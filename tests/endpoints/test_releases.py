"""Endpoints beside workers of other releases, and beside workers that lack a library."""

from datetime import UTC, datetime, timedelta

import pytest

from outbox import Conflict
from outbox.dispatch.upkeep import mask_stored_urls
from outbox.endpoints.broker import sender as broker
from outbox.endpoints.features import FEATURES


@pytest.mark.parametrize(
    ("newer", "named"),
    [
        ({"kind": "pigeon", "target": {"loft": 1}}, "the kind 'pigeon'"),
        ({"options": {"batching": 10}}, "the option 'batching'"),
        ({"options": {"filter": '{"a": {"$regex": "x"}}'}}, "its filter"),
        ({"options": {"tls": {"pin": "x"}}}, "the option 'tls'"),
        ({"state": "draining"}, "the state 'draining'"),
    ],
)
def test_what_a_newer_release_stored_is_held_and_reported_while_others_go_on(
    admin, add_endpoint, db, drain, receiver, newer, named
):
    add_endpoint("known")
    db.outbox_endpoints.update_one({"_id": add_endpoint("newer").id}, {"$set": newer})
    admin.events.publish("k", {})
    drain()
    assert [request.path for request in receiver.requests] == ["/known"]
    (held,) = admin.deliveries.list(endpoint="newer")
    assert (held.waiting, held.attempts) == ("held", 0)
    shown = admin.endpoints.get("newer")
    assert (shown.health, shown.held, named in shown.problem) == ("unsupported", True, True)
    with pytest.raises(Conflict, match="upgrade"):
        admin.endpoints.update("newer", max_concurrency=1)
    admin.endpoints.delete("newer")


def test_a_feature_that_a_live_worker_lacks_is_refused_by_name(admin, add_endpoint, db, settings):
    add_endpoint("before", timeout=5)
    until = datetime.now(UTC) + timedelta(hours=1)
    row = {"environment": settings.environment, "slots": 1, "handlers": [], "broker": "redis"}
    row |= {"seenAt": datetime.now(UTC), "expiresAt": until}
    db.outbox_workers.insert_many(
        [row | {"_id": "old@a"}, row | {"_id": "new@b", "features": list(FEATURES)}]
    )
    with pytest.raises(Conflict, match=r"old@a.*filter"):
        add_endpoint("filtered", filter={"a": 1})
    with pytest.raises(Conflict, match=r"old@a.*retrySchedule"):
        admin.endpoints.update("before", retry_schedule=[])
    with pytest.raises(Conflict, match=r"old@a.*backfill"):
        admin.endpoints.backfill("before")
    add_endpoint("noted", description="needs nothing of a worker")
    admin.endpoints.update("before", timeout=6)
    db.outbox_workers.delete_one({"_id": "old@a"})
    add_endpoint("filtered", filter={"a": 1})
    # The first release opens version 1 alone, so one that starts now cannot ignore an option.
    versions = {one["name"]: one["sealed"][0] for one in db.outbox_endpoints.find()}
    assert versions == {"before": 2, "noted": 1, "filtered": 2}
    admin.endpoints.update("filtered", filter=None)
    assert db.outbox_endpoints.find_one({"name": "filtered"})["sealed"][0] == 1


def test_a_missing_client_library_is_named_and_costs_no_attempt(
    admin, drain, redis_url, monkeypatch
):
    admin.endpoints.add_celery("jobs", redis_url, "shop.book", keys="#")
    admin.events.publish("k", {})
    with monkeypatch.context() as patch:
        patch.setitem(broker._LIBRARIES, "redis", ("not_installed.client", "kombu[redis]"))
        drain()
    (unwell,) = admin.endpoints.list(health="unwell")
    assert (unwell.health, "pip install 'kombu[redis]'" in unwell.problem) == ("unsupported", True)
    assert [one.failures for one in admin.deliveries.list()] == [0]
    admin.deliveries.replay_matching(status="PENDING")
    assert drain().succeeded
    assert admin.endpoints.get("jobs").health == "healthy"


def test_a_token_that_the_first_release_stored_in_the_clear_is_masked(admin, db, store, settings):
    url = "http://127.0.0.1:9/services/T0001/a8Xk2LmQ9zPw4RtY7uBn3CvE"
    admin.endpoints.add("chat", url)
    db.outbox_endpoints.update_one({}, {"$set": {"target.url": url}})
    assert "a8Xk" not in repr(admin.endpoints.get("chat"))
    mask_stored_urls(store, settings, store.clock.now())
    assert "a8Xk" not in repr(db.outbox_endpoints.find_one())
