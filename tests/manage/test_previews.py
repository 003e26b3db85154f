"""What the dashboard asks before it offers a replay, and why a delivery waits."""

from outbox import Reject, handler
from outbox.manage.views import Replayed, ReplayPreview
from tests.manage.helpers import everything, only


def test_a_preview_counts_what_a_replay_then_does(admin, drain, receiver):
    @handler("ledger", keys="k")
    def book(event):
        raise Reject("no")

    receiver.respond = lambda request: 500
    for name in ("failing", "deleted", "paused"):
        admin.endpoints.add(name, receiver.url(), keys="k")
    admin.endpoints.pause("paused")
    for _ in range(3):
        admin.events.publish("k")
    drain(max_attempts=1)
    admin.endpoints.delete("deleted")
    admin.deliveries.cancel(admin.deliveries.list(endpoint="paused").items[0].id)

    tenant = admin.restricted()
    assert admin.deliveries.preview_replay() == ReplayPreview(6, cancelled=1, endpoint_deleted=3)
    assert tenant.deliveries.preview_replay() == ReplayPreview(3, 1, 3, forbidden=3)
    assert tenant.deliveries.preview_replay(endpoint="failing", cap=3) == ReplayPreview(3)
    assert not tenant.deliveries.preview_replay(cap=9).is_exact
    assert admin.for_tenant("acme").deliveries.preview_replay() == ReplayPreview()
    assert tenant.deliveries.replay_matching() == Replayed(3, skipped=3)
    assert tenant.deliveries.replay_matching(include_cancelled=True) == Replayed(1, skipped=3)


def test_our_own_unrouted_notices_can_be_left_out(admin, drain, receiver):
    receiver.respond = lambda request: 500
    admin.endpoints.add("failing", receiver.url(), keys="k")
    for key in ("k", "k", "lost"):
        admin.events.publish(key)
    drain(max_attempts=1)
    assert len(everything(admin.events.list, status="UNROUTED")) == 3
    assert only(admin.events.list(status="UNROUTED", notices=False)).routing_key == "lost"
    assert {one.routing_key for one in admin.events.list(notices=False)} == {"k", "lost"}
    assert admin.events.preview_unrouted() == ReplayPreview(3)
    assert admin.events.preview_unrouted(notices=False) == ReplayPreview(1)
    assert admin.events.replay_unrouted(notices=False) == Replayed(1)


def test_the_blocker_is_named_however_far_ahead_it_is(admin, drain, receiver):
    receiver.respond = lambda request: 500
    admin.endpoints.add("a", receiver.url(), keys="k", block_on_failure=True)
    for number in range(4):
        admin.events.publish("k", event_id=number, ordering_key="one")
    drain(max_attempts=1)
    admin.endpoints.pause("a")
    first, last = (only(admin.deliveries.list(event_id=number)) for number in (0, 3))
    assert (first.blocks_key, last.waiting) == (True, "held")
    assert admin.deliveries.blocker(last.id) == first
    assert admin.deliveries.blocker(first.id) is None
