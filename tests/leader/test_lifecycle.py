import contextvars
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from celery import Celery

from outbox.errors import ConfigurationError, InvalidInput
from outbox.leader import (
    BackendError,
    Elected,
    Election,
    Failed,
    FirstRegistered,
    LeaseLost,
    MemoryLeases,
    Skipped,
    current_lease,
)
from outbox.leader.contract.forms import FORMS
from tests.leader.faulty import Faulty, down
from tests.support.waiting import wait_for

every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)


def warnings(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


@every_form
@pytest.mark.parametrize("wait_time", [0, 0.02])
def test_a_backend_failure_is_never_a_skip(form, wait_time, caplog):
    election = Election(Faulty(acquire=down), "job", wait_time=wait_time)
    result = form.run(election, pytest.fail)
    assert isinstance(result, Failed)
    assert not result.started
    assert isinstance(result.error.__cause__, ConnectionError)
    with pytest.raises(BackendError, match="could not acquire the lease 'job'"):
        form.run_if_leader(election, pytest.fail)
    assert not warnings(caplog)


def test_hold_raises_a_backend_failure():
    with pytest.raises(BackendError), Election(Faulty(acquire=down), "job").hold():
        pytest.fail("the block ran")


@every_form
def test_a_waiter_finds_the_grant_whose_answer_was_lost(form):
    def lose_answer(call):
        backend.faults.clear()
        call()
        raise TimeoutError

    backend = Faulty(acquire=lose_answer)
    election = Election(backend, "job", lease_time=600, wait_time=60, retry_interval=0.01)
    assert form.run(election, lambda: current_lease().fencing_number) == Elected(1)


@every_form
def test_a_failed_release_keeps_the_result(form, caplog):
    assert form.run(Election(Faulty(release=down), "job"), lambda: 7) == Elected(7)
    [record] = warnings(caplog)
    assert "will expire by itself" in record.message
    assert not record.exc_info


def test_a_skip_is_logged_at_debug_only(caplog):
    election = Election(MemoryLeases(), "job")
    with election.hold(), caplog.at_level(logging.DEBUG), election.hold() as second:
        assert second is None
        assert [record.levelname for record in caplog.records] == ["DEBUG"]


def test_the_holder_steps_down_a_tenth_before_the_backend_lets_go(clock):
    backend = MemoryLeases()
    with Election(backend, "job", lease_time=100, renew=False).hold() as lease:
        clock.now += 89
        assert (lease.lost, lease.remaining) == (False, 1)
        clock.now += 1
        assert lease.lost
        assert backend.snapshot()
        for refused in (lease.check, lease.extend):
            with pytest.raises(LeaseLost, match="not renewed in time"):
                refused()


def test_a_renewal_is_retried_until_it_works(clock, caplog):
    def hiccup(call):
        return down(call) if backend.calls["renew"] <= 3 else call()

    def is_renewed():
        clock.now += 0.004
        return lease.remaining > 80

    backend = Faulty(renew=hiccup)
    with Election(backend, "job", lease_time=100).hold() as lease:
        clock.now += 34
        wait_for(is_renewed, interval=0.005)
    assert backend.calls["renew"] == 4
    assert not warnings(caplog)


def test_an_outage_ends_the_lease_with_one_warning(clock, caplog):
    backend = Faulty(renew=down, release=down)

    def action():
        clock.now += 34
        wait_for(lambda: backend.calls["renew"])
        clock.now += 56
        return current_lease().wait_lost(600)

    result = Election(backend, "job", lease_time=100).run(action)
    assert (result.value, result.lost) == (True, True)
    wait_for(lambda: warnings(caplog))
    [record] = warnings(caplog)
    assert not record.exc_info


def test_a_renewal_answered_too_late_revives_nothing(clock):
    def slowly(call):
        renewed = call()
        clock.now += 20
        return renewed

    with Election(Faulty(renew=slowly), "job", lease_time=100, renew=False).hold() as lease:
        clock.now += 80
        with pytest.raises(LeaseLost):
            lease.extend()
        assert lease.lost


def test_a_renewal_that_lands_after_the_release_revives_nothing(clock):
    released, answers = threading.Event(), []
    backend = Faulty(renew=lambda call: released.wait(60) and answers.append(call()))
    with Election(backend, "job", lease_time=100).hold() as lease:
        clock.now += 40
        wait_for(lambda: backend.calls["renew"])
    released.set()
    assert wait_for(lambda: answers) == [False]
    assert lease.lost
    assert backend.snapshot() == []


@pytest.mark.parametrize(("delay", "ran"), [(95, True), (101, False)])
def test_a_slow_grant_is_confirmed_before_the_action(clock, delay, ran):
    def slowly(call):
        grant = call()
        clock.now += delay
        return grant

    backend = Faulty(acquire=slowly)
    result = Election(backend, "job", lease_time=100, min_hold=0 if ran else 600).run(
        lambda: current_lease().remaining
    )
    assert result == Elected(90) if ran else "raise lease_time" in str(result.error)
    assert backend.snapshot() == []


@every_form
def test_an_action_never_starts_on_a_lost_lease(clock, form):
    def stall(event):
        clock.now += 95 * (event.kind == "elected")

    backend = MemoryLeases()
    election = Election(backend, "job", lease_time=100, min_hold=600, observer=stall)
    result = form.run(election, pytest.fail)
    assert (type(result.error), result.started) == (LeaseLost, False)
    assert backend.snapshot() == []


def test_a_loss_that_only_the_release_sees_is_reported():
    backend = MemoryLeases()
    assert Election(backend, "job").run(backend._records.clear).lost


def test_the_minimum_hold_ends(clock):
    election = Election(MemoryLeases(), "job", lease_time=10, min_hold=timedelta(hours=1))
    assert isinstance(election.run(lambda: 1 / 0), Failed)
    clock.now += 3599
    assert election.run(lambda: 1) == Skipped()
    clock.now += 1
    assert election.run(lambda: 1) == Elected(1)


def test_no_thread_outlives_its_term():
    before = set(threading.enumerate())
    with Election(MemoryLeases(), "job", policy=FirstRegistered()).hold():
        started = set(threading.enumerate()) - before
        assert {"outbox-lease", "outbox-candidacy"} <= {thread.name for thread in started}
    wait_for(lambda: not any(t.is_alive() for t in started if t.name.startswith("outbox-")))


def test_current_lease_is_the_innermost():
    backend = MemoryLeases()
    with Election(backend, "outer").hold():
        assert Election(backend, "inner").run(lambda: current_lease().name) == Elected("inner")
        assert current_lease().name == "outer"
    with pytest.raises(ConfigurationError, match="no lease is held"):
        current_lease()


def test_a_block_may_end_in_another_context():
    backend = MemoryLeases()
    block = Election(backend, "job").hold()
    contextvars.copy_context().run(block.__enter__)
    contextvars.copy_context().run(block.__exit__, None, None, None)
    assert backend.snapshot() == []


def test_a_queued_future_holds_nothing_and_can_be_cancelled():
    backend, go = Faulty(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(go.wait, 60)
        future = Election(backend, "job").submit(pool, pytest.fail)
        assert future.cancel()
        go.set()
    assert not backend.calls


def test_an_action_that_would_run_after_the_release_is_refused():
    async def later():
        pytest.fail("the coroutine ran")

    election = Election(MemoryLeases(), "job")
    with pytest.raises(InvalidInput, match="run_async"):
        election.run_if_leader(later)
    with pytest.raises(InvalidInput, match="generator"):
        election.guard(lambda: (yield))


def test_a_guarded_celery_task_keeps_its_name_and_signature():
    election = Election(MemoryLeases(), "job")
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(bind=True, shared=False)
    @election.guard
    def double(self, number):
        return self.request.id, number * 2

    assert double.name.endswith(".double")
    assert double.apply((4,), task_id="t1").get() == ("t1", 8)
    with election.hold():
        assert double.apply((4,)).get() is None
    with pytest.raises(TypeError, match="number"):
        double.delay()
