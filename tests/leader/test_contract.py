from dataclasses import replace

import pytest

from outbox.leader import MemoryLeases
from outbox.leader.contract import checks


@pytest.mark.parametrize("check", checks(), ids=str)
def test_contract(backend, check):
    check(backend)


class ReleasesAnyone(MemoryLeases):
    def release(self, holder, *, min_hold):
        return all(MemoryLeases.release(self, h, min_hold=0) for h in self.snapshot(holder.name))


class AdmitsOneMore(MemoryLeases):
    def acquire(self, name, *, slots, **rest):
        return super().acquire(name, slots=slots + 1, **rest)


class ForgetsFencing(MemoryLeases):
    def release(self, holder, *, min_hold):
        return bool(self._records.pop(holder.name, None))


class PretendsToRenew(MemoryLeases):
    def renew(self, holder, *, lease_time):
        return True


class NeverCounts(MemoryLeases):
    def candidates(self, name):
        return [replace(each, failures=0) for each in super().candidates(name)]


@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        (ReleasesAnyone, "a_former_holder_changes_nothing"),
        (AdmitsOneMore, "a_race_fills_each_slot_once"),
        (AdmitsOneMore, "asyncio-contention_is_a_skip"),
        (ForgetsFencing, "fencing_numbers_rise_across_slots"),
        (PretendsToRenew, "renewal_lengthens_and_never_shortens"),
        (NeverCounts, "futures-only_the_chosen_run_and_are_scored"),
    ],
)
def test_the_suite_catches_a_broken_backend(broken, rule):
    [check] = [check for check in checks() if check.name == rule]
    with pytest.raises(AssertionError):
        check(broken())


def test_a_backend_without_candidates_passes_the_rest():
    class LeasesOnly(MemoryLeases):
        register = withdraw = candidates = None

    for check in checks(candidates=False):
        check(LeasesOnly())
