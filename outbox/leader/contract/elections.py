"""Rules for single and group elections, in any form."""

import asyncio
import concurrent.futures
from datetime import timedelta

from outbox.leader.backend import LeaseBackend
from outbox.leader.contract.forms import Form
from outbox.leader.contract.support import (
    LONG,
    MAX_WAIT_SECONDS,
    SHORT,
    ask,
    expect,
    raises,
    raising,
    take,
)
from outbox.leader.election import Election
from outbox.leader.lease import current_lease
from outbox.leader.metrics import ElectionEvent
from outbox.leader.outcomes import Elected, Failed, LeaseLost, Skipped


def the_leader_runs_and_releases(backend: LeaseBackend, name: str, form: Form) -> None:
    election = Election(backend, name, lease_time=LONG)
    expect(form.run_if_leader(election, lambda: len(backend.snapshot(name))), 1, "the holders")
    expect(form.run(election, lambda: None), Elected(None), "an action that returns None")
    expect(backend.snapshot(name), [], "the holders afterwards")


def contention_is_a_skip(backend: LeaseBackend, name: str, form: Form) -> None:
    take(backend, name)
    action = raising(AssertionError("the action ran without the lease"))
    expect(form.run_if_leader(Election(backend, name), action), None, "run_if_leader")
    expect(form.run(Election(backend, name, wait_time=SHORT), action), Skipped(), "run")


def the_actions_error_comes_back(backend: LeaseBackend, name: str, form: Form) -> None:
    election, error = Election(backend, name, lease_time=LONG), KeyError("job")
    with raises(KeyError):
        form.run_if_leader(election, raising(error))
    result = form.run(election, raising(error))
    expect((result, result.started), (Failed(error), True), "the result, and whether it started")
    expect(backend.snapshot(name), [], "the holders afterwards")


def interruptions_pass_through(backend: LeaseBackend, name: str, form: Form) -> None:
    cancellations = (asyncio.CancelledError, concurrent.futures.CancelledError)
    for kind in (KeyboardInterrupt, SystemExit, *cancellations):
        with raises(kind):
            form.run(Election(backend, name, lease_time=LONG), raising(kind()))
        expect(backend.snapshot(name), [], f"the holders after {kind.__name__}")


def a_waiter_takes_over(backend: LeaseBackend, name: str, form: Form) -> None:
    dead = take(backend, name, lease_time=SHORT)
    seen: list[ElectionEvent] = []
    election = Election(
        backend, name, wait_time=MAX_WAIT_SECONDS, retry_interval=0.02, observer=seen.append
    )
    number = form.run_if_leader(election, lambda: current_lease().fencing_number)
    expect(number > dead.fencing_number, True, "a higher fencing number")
    kinds = ["attempt", "elected", "ownership_change", "takeover_latency", "body_duration"]
    expect([each.kind for each in seen], kinds, "the events")
    expect((seen[3].seconds or 0) >= SHORT, True, "a latency of at least the lease time")


def a_minimum_hold_outlasts_the_action(backend: LeaseBackend, name: str, form: Form) -> None:
    election = Election(backend, name, min_hold=LONG)
    expect([form.run(election, lambda: 1) for _ in range(2)], [Elected(1), Skipped()], "two runs")


def renewal_outlasts_the_lease_time(backend: LeaseBackend, name: str, form: Form) -> None:
    def outlast(lock: str, lease_time: float) -> object:
        def action() -> bool:
            return not current_lease().wait_lost(1.2 * lease_time) and not ask(backend, lock)

        return form.run(Election(backend, lock, lease_time=lease_time), action)

    # A stalled machine rightly loses a short lease, so a loss is tried again with a longer one.
    for lease_time in (0.25, 1, 4, 16):
        if (result := outlast(f"{name}:{lease_time}", lease_time)) == Elected(True):
            break
    expect(result, Elected(True), "still the only holder after the lease time")


def extension_is_explicit_without_renewal(backend: LeaseBackend, name: str, form: Form) -> None:
    def action() -> object:
        current_lease().extend(3 * LONG)
        [holder] = backend.snapshot(name)
        return holder.expires_at - holder.renewed_at, current_lease().remaining > 2 * LONG

    result = form.run(Election(backend, name, lease_time=LONG, renew=False), action)
    expect(result, Elected((timedelta(seconds=3 * LONG), True)), "the extended lease")


def a_taken_lease_signals_its_loss(backend: LeaseBackend, name: str, form: Form) -> None:
    def action() -> bool:
        backend.release(backend.snapshot(name)[0], min_hold=0)
        take(backend, name, node="successor")
        with raises(LeaseLost):
            current_lease().extend()
        return current_lease().lost

    result = form.run(Election(backend, name, lease_time=LONG), action)
    expect(result, Elected(True), "the loss signal")
    expect(result.lost, True, "the result's loss flag")
    expect([h.node for h in backend.snapshot(name)], ["successor"], "the holders afterwards")


def each_leader_of_a_group_knows_its_slot(backend: LeaseBackend, name: str, form: Form) -> None:
    group = Election(backend, name, slots=3, lease_time=LONG)
    for slot in range(3):
        expect(form.run(group, lambda: current_lease().slot), Elected(slot), "the lowest free slot")
        take(backend, name, slots=3)
    expect(form.run(group, lambda: None), Skipped(), "a fourth leader")


def prefixes_keep_elections_apart(backend: LeaseBackend, name: str, form: Form) -> None:
    take(backend, f"{name}:a:job")
    results = [
        form.run(Election(backend, "job", environment=name, tenant=tenant), lambda: 1)
        for tenant in ("a", "b", None)
    ]
    expect(results, [Skipped(), Elected(1), Elected(1)], "the results for three tenants")
