"""Routing passes stay short while a quiet tenant waits for them."""

import pytest
from outbox.dispatch.context import Context
from outbox.dispatch.pass_size import QUIET_TENANT_FOR, PassSize
from outbox.dispatch.route_pass import route_pending

from outbox.dispatch import pass_size


def after(*seconds, quiet=True):
    size = PassSize()
    for took in seconds:
        size.note_pass(0, took, had_quiet_tenant=quiet)
    return size


@pytest.mark.parametrize(
    ("seconds", "batch"),
    [([], 500), ([0.1], 500), ([0.5], 250), ([0.5, 0.25], 250), ([60], 125), ([60, 0], 250)],
)
def test_the_batch_follows_the_time_of_a_pass(seconds, batch):
    assert after(*seconds).of(500, 0) == batch


def test_a_pass_takes_at_least_one_event():
    assert after(60).of(1, 60) == 1


def test_a_backlog_that_delays_nobody_keeps_full_batches():
    assert after(60, quiet=False).of(500, 60) == 500


def test_full_batches_return_once_the_quiet_tenant_is_gone():
    size = after(1)
    size.note_pass(1, 2, had_quiet_tenant=False)
    assert size.of(500, QUIET_TENANT_FOR) == 125
    assert size.of(500, QUIET_TENANT_FOR + 1) == 500


def test_a_later_quiet_tenant_starts_from_the_full_batch_that_was_taken():
    size = after(1)
    size.note_pass(100, 100.5, had_quiet_tenant=True)
    assert size.of(500, 101) == 250


@pytest.mark.parametrize(("others", "next_pass"), [(0, 40), (1, 10), (20, 40)])
def test_slow_passes_shrink_only_beside_a_quiet_tenant(
    db, store, settings, leader, monkeypatch, others, next_pass
):
    monkeypatch.setattr(pass_size, "PASS_SECONDS", 1e-9)
    settings = settings.changed(batch_size=40)
    context = Context(store, leader.outlet, store.clock, settings, leader.state, is_shared=True)
    db.outbox_events.insert_many({"routingKey": "a", "tenant": "noisy"} for _ in range(200))
    route_pending(context)
    for number in range(others):
        db.outbox_events.insert_one({"routingKey": "a", "tenant": f"other-{number}"})
    route_pending(context)
    assert route_pending(context).events == next_pass
