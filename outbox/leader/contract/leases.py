"""Rules for the four methods of `LeaseBackend`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

from outbox.leader.backend import Grant, Holder, LeaseBackend
from outbox.leader.contract.support import LONG, SHORT, ask, eventually, expect, present, take


def _lapsed(backend: LeaseBackend, name: str) -> Holder:
    holder = take(backend, name, lease_time=SHORT)
    eventually(lambda: not backend.snapshot(name), "the lease to expire")
    return holder


def a_grant_describes_its_holder(backend: LeaseBackend, name: str) -> None:
    grant = present(ask(backend, name), "the first grant")
    holder = grant.holder
    expect((holder.name, holder.slot, holder.node), (name, 0, "a"), "name, slot and node")
    expect((holder.released, grant.previous), (False, None), "released and previous")
    expect(holder.expires_at - holder.acquired_at, timedelta(seconds=LONG), "the lease time")
    present(holder.acquired_at.tzinfo, "the time zone")
    expect(backend.snapshot(name), [holder], "the snapshot")


def a_held_lease_is_refused_even_to_its_own_node(backend: LeaseBackend, name: str) -> None:
    holder = take(backend, name)
    expect(ask(backend, name), None, "a second grant")
    expect(backend.snapshot(name), [holder], "the holders after a refusal")


def an_owner_that_asks_again_keeps_its_slot(backend: LeaseBackend, name: str) -> None:
    other, first = take(backend, name, slots=2), take(backend, name, slots=2)
    backend.release(other, min_hold=0)
    again = backend.acquire(name, slots=2, owner=first.owner, node="a", lease_time=2 * LONG)
    holder = present(again, "the repeated grant").holder
    expect(backend.snapshot(name), [holder], "the holders")
    expect(holder.fencing_number, first.fencing_number, "the fencing number")
    expect(holder.expires_at - holder.renewed_at, timedelta(seconds=2 * LONG), "the lease time")


def an_expired_lease_is_taken_over(backend: LeaseBackend, name: str) -> None:
    old = take(backend, name, lease_time=SHORT)
    grant = eventually(lambda: ask(backend, name, node="b"), "a takeover")
    expect(grant.previous, old, "the previous holder")
    expect(grant.holder.acquired_at >= old.expires_at, True, "taken only after the expiry")
    expect(grant.holder.fencing_number > old.fencing_number, True, "a higher fencing number")


def an_expired_lease_cannot_be_renewed(backend: LeaseBackend, name: str) -> None:
    expect(backend.renew(_lapsed(backend, name), lease_time=LONG), False, "a late renewal")
    expect(backend.snapshot(name), [], "the holders")


def a_former_holder_changes_nothing(backend: LeaseBackend, name: str) -> None:
    old = _lapsed(backend, name)
    new = take(backend, name)
    for stale in (old, replace(old, owner=new.owner), replace(new, owner=old.owner)):
        expect(backend.renew(stale, lease_time=2 * LONG), False, "a stale renewal")
        expect(backend.release(stale, min_hold=0), False, "a stale release")
    expect(backend.snapshot(name), [new], "the holders")


def renewal_lengthens_and_never_shortens(backend: LeaseBackend, name: str) -> None:
    holder = take(backend, name)
    expect(backend.renew(holder, lease_time=2 * LONG), True, "a renewal")
    [longer] = backend.snapshot(name)
    expect(longer.expires_at - longer.renewed_at, timedelta(seconds=2 * LONG), "the new time")
    expect(longer.fencing_number, holder.fencing_number, "the fencing number")
    expect(backend.renew(holder, lease_time=SHORT), True, "a short renewal")
    expect([h.expires_at for h in backend.snapshot(name)], [longer.expires_at], "the expiry")


def release_is_final_and_repeatable(backend: LeaseBackend, name: str) -> None:
    holder = take(backend, name)
    expect([backend.release(holder, min_hold=0) for _ in range(2)], [True, True], "two releases")
    expect(backend.renew(holder, lease_time=LONG), False, "a renewal after the release")
    previous = present(present(ask(backend, name), "the next grant").previous, "its predecessor")
    expect((previous.owner, previous.released), (holder.owner, True), "the previous holder")


def a_minimum_hold_counts_from_the_acquisition(backend: LeaseBackend, name: str) -> None:
    holder = take(backend, name)
    backend.release(holder, min_hold=2 * LONG)
    expect(backend.renew(holder, lease_time=3 * LONG), False, "a renewal after the release")
    until = holder.acquired_at + timedelta(seconds=2 * LONG)
    expect(backend.snapshot(name), [replace(holder, released=True, expires_at=until)], "the hold")
    again = backend.acquire(name, slots=1, owner=holder.owner, node="a", lease_time=LONG)
    expect([again, ask(backend, name)], [None, None], "grants during the hold")


def fencing_numbers_rise_across_slots(backend: LeaseBackend, name: str) -> None:
    holders = [take(backend, name, slots=3) for _ in range(3)]
    expect(ask(backend, name, slots=3), None, "a fourth grant")
    for freed in (1, 0, 2):
        backend.release(holders[freed], min_hold=0)
        holders.append(take(backend, name, slots=3))
    expect([holder.slot for holder in holders], [0, 1, 2, 1, 0, 2], "the slots")
    numbers = [holder.fencing_number for holder in holders]
    expect(numbers, sorted(set(numbers)), "the fencing numbers")


def a_race_fills_each_slot_once(backend: LeaseBackend, name: str) -> None:
    racers = 8
    start = threading.Barrier(racers)

    def race(slots: int) -> Grant | None:
        start.wait()
        return ask(backend, name, slots=slots)

    with ThreadPoolExecutor(racers) as pool:
        for slots in (1, 3, 3, 1):
            won = [grant.holder for grant in pool.map(race, [slots] * racers) if grant]
            expect(sorted(holder.slot for holder in won), list(range(slots)), "the slots won")
            expect(len({holder.fencing_number for holder in won}), slots, "distinct numbers")
            for holder in won:
                backend.release(holder, min_hold=0)


def names_and_nodes_stay_text(backend: LeaseBackend, name: str) -> None:
    for text in ("$x", "$$NOW", ".*", "[a]?", "a.b", "\\", "%_", "'\"", "{é} 😀"):
        take(backend, f"{name}:{text}", node=text)
    take(backend, f"{name}:a-b")
    everyone = backend.snapshot(name)
    expect([h.name for h in everyone], sorted(h.name for h in everyone), "the order")
    expect(len(everyone), 10, "the number of holders")
    for holder in everyone:
        expect(backend.snapshot(holder.name), [holder], "a snapshot by prefix")
        expect(holder.node in ("a", holder.name.partition(":")[2]), True, f"node {holder.node!r}")
