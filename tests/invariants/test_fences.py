"""The state machine can fail: each history passes, and breaks a rule once its fence is gone."""

import pytest

from tests.invariants.actors import at_write
from tests.invariants.fences import REMOVALS
from tests.invariants.machine import SECOND

ONE = [("one", None)]


def two_workers_that_both_read_the_claim(outbox):
    outbox.insert_and_dispatch(ONE)
    outbox.start(stop=at_write(0))
    outbox.start(repeat=True)
    outbox.resume()


def two_pollers_at_once(outbox):
    outbox.insert_and_dispatch(ONE, leader=2, stop=at_write(1))
    outbox.insert(ONE, SECOND)
    outbox.dispatch(leader=0)
    outbox.resume()


def repeated_messages(outbox):
    outbox.insert_and_dispatch(ONE * 2)
    outbox.start()
    outbox.start(repeat=True)


def late_outcome(outbox):
    outbox.insert_and_dispatch(ONE)
    outbox.start()
    outbox.recover(wait=31)
    outbox.start()
    outbox.finish(pick=0)


def late_keep_alive(outbox):
    outbox.insert_and_dispatch(ONE)
    outbox.start()
    outbox.recover(wait=31, stop=at_write(0))
    outbox.keep_alive()
    outbox.resume()


def takeover(outbox):
    outbox.insert_and_dispatch([("one", "k")], stop=at_write(0, "after"))
    outbox.resume(fate="die")
    outbox.insert_and_dispatch([("one", "k")], leader=1)


def replay_during_retention(outbox):
    outbox.insert_and_dispatch(ONE)
    outbox.work_without_a_fault()
    outbox.remove_finished(stop=at_write(0))
    outbox.replay()
    outbox.resume()


def play(outbox, history):
    try:
        history(outbox)
    finally:
        outbox.teardown()


@pytest.mark.parametrize(
    ("fence", "history", "broken_rule"),
    [
        ("first to start", repeated_messages, "a running claim was taken"),
        (
            "first to write the start",
            two_workers_that_both_read_the_claim,
            "a running claim was taken",
        ),
        ("own partition", two_pollers_at_once, "a cap was exceeded"),
        ("own run", late_outcome, "a claim that is not its own"),
        ("still expired", late_keep_alive, "a live claim was taken"),
        ("in turn", takeover, "routed past an earlier one"),
        ("kept first", replay_during_retention, "an open delivery has lost its event"),
    ],
)
def test_a_rule_breaks_without_its_fence(new_machine, monkeypatch, fence, history, broken_rule):
    play(new_machine(), history)

    REMOVALS[fence](monkeypatch)

    with pytest.raises(AssertionError, match=broken_rule):
        play(new_machine(), history)
