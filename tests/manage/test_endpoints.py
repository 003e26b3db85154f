import json
from concurrent.futures import ThreadPoolExecutor

import bson
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from outbox import Admin, ConfigurationError, Conflict, InvalidInput, NotFound, handler
from outbox.manage import lifecycle
from tests.manage.helpers import BROKER, URL, everything, only


def verifies(secret, request):
    try:
        Webhook(secret).verify(request.body, dict(request.headers))
    except WebhookVerificationError:
        return False
    return True


def test_no_secret_is_shown_or_stored_in_the_clear(admin, db):
    url = "http://user:hunter2@127.0.0.1:9/h?sig=hunter2"
    admin.endpoints.add("a", url, headers={"X-Api-Key": "hunter2", "X-Shop": "berlin"})
    admin.endpoints.add_celery("b", BROKER, "shop.book")
    admin.endpoints.add_kombu("c", BROKER, "orders")
    shown = json.dumps(admin.endpoints.list().as_json()) + repr(admin.endpoints.list())
    stored = b"".join(map(bson.encode, db.outbox_endpoints.find()))
    assert "berlin" in shown
    for secret in ("hunter2", admin.endpoints.secret("a").removeprefix("whsec_")):
        assert secret not in shown
        assert secret.encode() not in stored


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"name": "a b"}, InvalidInput, "not a valid name"),
        ({"url": "ftp://127.0.0.1/"}, InvalidInput, "http://"),
        ({"keys": ["a", "x" * 256]}, InvalidInput, "255 bytes"),
        ({"keys": map(str, range(1001))}, InvalidInput, "1,000"),
        ({"max_concurrency": 0}, InvalidInput, "concurrency"),
        ({"rate_limit": float("nan")}, InvalidInput, "rate limit"),
        ({"block_on_failure": "no"}, InvalidInput, "True or False"),
        ({"source": "nowhere"}, NotFound, "nowhere"),
        ({"state": "paused"}, TypeError, "state"),
    ],
)
def test_a_refused_endpoint_leaves_nothing(admin, db, arguments, error, words):
    with pytest.raises(error, match=words):
        admin.endpoints.add(**{"name": "a", "url": URL, "keys": "#"} | arguments)
    assert db.outbox_endpoints.count_documents({}) == db.outbox_bindings.count_documents({}) == 0


def test_names_are_unique_within_a_tenant_and_their_number_is_limited(admin, monkeypatch):
    admin.endpoints.add("a", URL)
    admin.for_tenant("acme").endpoints.add("a", URL)
    with pytest.raises(Conflict, match="exists already"):
        admin.endpoints.add("a", URL)
    listed = everything(admin.for_tenant("*").endpoints.list, limit=1)
    assert [(one.tenant, one.name) for one in listed] == [("acme", "a"), ("default", "a")]
    monkeypatch.setattr(lifecycle, "MAX_ENDPOINTS", 1)
    with pytest.raises(InvalidInput, match="limit of 1 endpoints"):
        admin.endpoints.add("b", URL)


def test_update_changes_what_is_given_and_keeps_masked_values(admin, drain, receiver):
    headers = {"Authorization": "Bearer hunter2"}
    shown = admin.endpoints.add("a", URL, keys="#", headers=headers, rate_limit=5).target
    secret = admin.endpoints.secret("a")
    changed = admin.endpoints.update("a", url=receiver.url("/new"), headers=shown["headers"])
    assert (changed.rate_limit, changed.revision) == (5, 2)
    assert admin.endpoints.update("a", rate_limit=None).rate_limit is None
    admin.events.publish("k", {})
    drain()
    (request,) = receiver.requests
    assert (request.path, request.headers["authorization"]) == ("/new", "Bearer hunter2")
    assert verifies(secret, request)


def test_a_repeated_update_tells_routing_of_a_filter_that_a_crash_left_untold(
    admin, store, receiver, monkeypatch
):
    admin.endpoints.add("a", receiver.url(), filter={"n": 1})
    before = store.routes.versions(["default"])
    with monkeypatch.context() as patch:
        patch.setattr(type(store.routes), "changed", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            admin.endpoints.update("a", filter={"n": 2})
    admin.endpoints.update("a", filter={"n": 2})
    assert store.routes.versions(["default"]) != before


def test_a_brokers_url_can_change(admin):
    admin.endpoints.add_celery("task", BROKER, "shop.book", queue="slow")
    admin.endpoints.add_kombu("bus", BROKER, "orders", routing_key="fixed")
    for name in ("task", "bus"):
        before = admin.endpoints.get(name).target
        after = admin.endpoints.update(name, url="redis://127.0.0.1:9/5").target
        assert after == before | {"broker": "redis://127.0.0.1:9/5"}


def test_concurrent_changes_are_all_kept(admin):
    admin.endpoints.add("a", URL)
    with ThreadPoolExecutor(4) as pool:
        rotated = pool.submit(admin.endpoints.rotate_secret, "a")
        changes = [{"max_concurrency": 7}, {"method": "PUT"}, {"headers": {"x-a": "1"}}]
        list(pool.map(lambda change: admin.endpoints.update("a", **change), changes))
    found = admin.endpoints.get("a")
    assert (found.max_concurrency, found.target["method"], found.revision) == (7, "PUT", 5)
    assert found.target["headers"] == {"x-a": "1"}
    assert admin.endpoints.secret("a") == rotated.result()


def test_a_paused_endpoints_deliveries_are_held_and_then_arrive(admin, drain, receiver):
    admin.endpoints.add("a", receiver.url(), keys="#")
    assert admin.endpoints.pause("a").held
    for number in range(100):
        admin.events.publish("k", number)
    drain()
    waiting = everything(admin.deliveries.list, status="PENDING")
    assert [one.waiting for one in waiting] == ["held"] * 100
    assert not receiver.requests
    admin.endpoints.resume("a")
    drain()
    assert sorted(request.json() for request in receiver.requests) == list(range(100))


def test_resume_revives_a_disabled_endpoint(admin, drain, receiver):
    receiver.respond = lambda request: 410
    admin.endpoints.add("a", receiver.url(), keys="#")
    admin.events.publish("k")
    drain()
    disabled = admin.endpoints.get("a")
    assert (disabled.state, only(admin.deliveries.list()).waiting) == ("disabled", "held")
    receiver.respond = lambda request: 200
    resumed = admin.endpoints.resume("a")
    assert (resumed.held, resumed.disabled_reason, resumed.last_error) == (False, None, None)
    assert resumed.revision > disabled.revision
    admin.deliveries.replay_matching(status="PENDING")
    drain()
    assert only(admin.deliveries.list()).status == "DONE"


def test_deleting_ends_every_pending_delivery_with_a_reason(settings, drain, db):
    with Admin.connect(settings.changed(batch_size=2)) as admin:
        admin.endpoints.add("a", URL, keys="#")
        admin.endpoints.pause("a")
        for number in range(5):
            admin.events.publish("k", ordering_key="one" if number % 2 else None)
        drain()
        admin.endpoints.delete("a")
        ended = [(one.status, one.last_error, one.endpoint) for one in admin.deliveries.list()]
        assert ended == [("FAILED", "the endpoint was deleted", None)] * 5
        assert db.outbox_bindings.count_documents({}) == 0
        drain()
        assert {event.status for event in admin.events.list(notices=False)} == {"FAILED"}
        with pytest.raises(NotFound):
            admin.endpoints.delete("a")


def test_both_secrets_sign_during_the_overlap_and_only_the_new_after(admin, drain, receiver):
    admin.endpoints.add("a", receiver.url(), keys="#")
    secrets = [admin.endpoints.secret("a")]
    for overlap in ("1h", 0):
        secrets.append(admin.endpoints.rotate_secret("a", overlap=overlap))
        admin.events.publish("k", {})
        drain()
    valid = [[verifies(secret, request) for secret in secrets] for request in receiver.requests]
    assert valid == [[True, True, False], [False, False, True]]


def test_of_two_rotations_from_one_revision_the_second_is_refused(admin):
    revision = admin.endpoints.add("a", URL).revision
    secret = admin.endpoints.rotate_secret("a", revision=revision)
    with pytest.raises(Conflict, match="has changed"):
        admin.endpoints.rotate_secret("a", revision=revision)
    assert admin.endpoints.secret("a") == secret


def test_reseal_lets_the_old_key_go(admin, settings):
    def with_keys(key, old=()):
        keys = {"secret_key": key * 32, "old_secret_keys": old}
        return Admin.connect(settings.changed(**keys))

    admin.for_tenant("acme").endpoints.add("a", URL)
    admin.endpoints.add("a", URL)
    secret = admin.endpoints.secret("a")
    with with_keys("n") as new, with_keys("n", [settings.secret_key]) as both:
        with pytest.raises(ConfigurationError, match=r"not 2, such as acme:a.*OLD_SECRET_KEYS"):
            new.endpoints.reseal()
        assert [both.endpoints.reseal(), both.endpoints.reseal()] == [2, 0]
        assert new.endpoints.secret("a") == secret


def test_a_test_event_reaches_its_endpoint_alone(admin, drain, receiver):
    admin.endpoints.add("tested", receiver.url("/tested"))
    admin.endpoints.add("all", receiver.url("/all"), keys="#")
    admin.bindings.add("outbox.system", "#", endpoint="all")
    sent = admin.endpoints.send_test("tested")
    drain()
    assert [(r.path, r.webhook_id) for r in receiver.requests] == [("/tested", sent.event_id)]


def test_the_administrator_manages_a_handler_for_every_tenant(admin, drain):
    seen = []
    handler("audit", keys="#", tenant="*")(lambda event: seen.append(event.tenant))
    drain()
    every, acme = admin.for_tenant("*"), admin.for_tenant("acme")
    assert every.endpoints.pause("audit").tenant == "*"
    acme.events.publish("k")
    drain()
    assert only(acme.deliveries.list(endpoint="audit", status="PENDING")).waiting == "held"
    assert only(acme.deliveries.list(status="PENDING")).endpoint_tenant == "*"
    every.endpoints.resume("audit")
    every.endpoints.send_test("audit")
    drain()
    assert sorted(seen) == ["acme", "default"]
    with pytest.raises(Conflict, match="@handler"):
        every.endpoints.update("audit", max_concurrency=1)
    every.endpoints.delete("audit")
    assert every.endpoints.list().items == every.bindings.list().items == ()


def test_a_newer_format_is_refused_before_any_write(settings, db):
    db.outbox_meta.insert_one({"_id": "format", "version": 99})
    with Admin.connect(settings) as admin, pytest.raises(ConfigurationError, match="upgrade"):
        admin.endpoints.add("a", URL)
    assert db.list_collection_names() == ["outbox_meta"]
