"""Endpoints on workers that lack a library."""

from outbox.endpoints.broker import sender as broker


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
