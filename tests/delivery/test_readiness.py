"""A worker that lacks a key or a handler leaves deliveries to one that has it."""

import pytest

from outbox.delivery.readiness import Readiness
from outbox.security import SecretBox
from outbox.store.monitoring.workers import WorkerRow
from tests.support.dispatching import ago


@pytest.fixture
def hook(store, add_endpoint):
    (endpoint,) = store.endpoints.load([add_endpoint().id]).values()
    return endpoint


@pytest.fixture
def readiness(store, settings, monkeypatch):
    monkeypatch.setattr("outbox.delivery.readiness._PEERS_CACHE_SECONDS", 0)
    wrong = settings.changed(secret_key="another key, which sealed nothing at all")
    return Readiness(store, wrong, "sick", ["default:ledger"])


@pytest.fixture
def peer(store, settings):
    def beat(**fields):
        keys = frozenset(SecretBox.from_settings(settings).key_ids)
        values = {"key_ids": keys, "handlers": frozenset({"default:ledger"})} | fields
        store.workers.heartbeat(
            WorkerRow(name="peer", slots=10, seen_at=ago(0), **values), ago(-60)
        )

    return beat


@pytest.mark.parametrize(
    ("fields", "leaves_to_others", "stands_aside"),
    [
        ({}, True, True),
        ({"handlers": frozenset()}, True, False),
        ({"problem": "it lacks another key"}, True, False),
        ({"key_ids": frozenset()}, False, False),
    ],
    ids=["an abler peer", "a peer without its handler", "a sick peer", "a peer without the key"],
)
def test_it_stands_aside_only_for_a_peer_that_can_do_it_all(
    readiness, hook, peer, fields, leaves_to_others, stands_aside
):
    peer(**fields)
    assert (readiness.leaves_to_others(hook), readiness.stands_aside) == (
        leaves_to_others,
        stands_aside,
    )
    assert "OUTBOX_SECRET_KEY" in readiness.problem


def test_it_returns_when_the_peer_leaves_and_is_well_once_the_endpoint_is_gone(
    admin, store, readiness, hook, peer
):
    peer()
    readiness.leaves_to_others(hook)
    store.workers.leave("peer")
    readiness.review()
    assert (readiness.stands_aside, bool(readiness.problem)) == (False, True)
    admin.endpoints.delete("hook")
    readiness.review()
    assert readiness.problem is None


def test_a_silent_worker_is_named_until_another_starts_on_its_host(store):
    def beat(name, until, started_at):
        row = WorkerRow(name=name, slots=1, seen_at=ago(30), started_at=started_at)
        store.workers.heartbeat(row, until)

    beat("celery@a:1", ago(10), ago(100))
    beat("celery@a:2", ago(-60), ago(100))
    assert [row.name for row in store.workers.silent(ago(0))] == ["celery@a:1"]
    beat("celery@a:3", ago(-60), ago(5))
    assert store.workers.silent(ago(0)) == []
