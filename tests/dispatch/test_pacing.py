import pytest

from outbox.dispatch import pacing


def test_looks_slow_down_until_work_is_found():
    looks = [pacing.QUICKEST]
    for _ in range(10):
        looks.append(pacing.next_look(looks[-1], found_work=False))
    assert looks == sorted(looks)
    assert looks[-1] == pacing.SLOWEST
    assert pacing.next_look(looks[-1], found_work=True) == pacing.QUICKEST


@pytest.mark.parametrize(
    ("resting", "waits_for_workers", "is_active", "wait"),
    [
        ([], False, False, 1),
        ([], False, True, 0.25),
        ([], True, True, 0.02),
        ([100.5], False, False, 0.5),
    ],
)
def test_the_next_claiming_pass_comes_with_the_first_reason_for_one(
    resting, waits_for_workers, is_active, wait
):
    state = {"waits_for_workers": waits_for_workers, "is_active": is_active}
    assert pacing.claim_wait(100, 101, resting, 0.02, **state) == wait
