import asyncio
import inspect
import threading

import pytest

from outbox.leader import Elected, Election, LeaseLost, MemoryLeases, Skipped, current_lease
from tests.leader.faulty import Faulty


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_taken_lease_cancels_the_action(backend, name):
    seen = []

    async def action():
        backend.release(backend.snapshot(name)[0], min_hold=0)
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            seen.append(current_lease().lost)
            raise

    async def main():
        while not seen:  # A stalled machine may lose so short a lease before the action starts.
            result = await Election(backend, name, lease_time=0.3).run_async(action)
        return result, asyncio.current_task().cancelling()

    result, cancelling = asyncio.run(main())
    assert (type(result.error), result.started) == (LeaseLost, True)
    assert (seen, cancelling) == ([True], 0)


def test_a_hanging_backend_does_not_delay_the_cancellation(clock):
    over = threading.Event()
    backend = Faulty(renew=lambda call: over.wait(600))

    async def main():
        async with Election(backend, "job", lease_time=100).hold_async():
            clock.now += 40
            await until(lambda: backend.calls["renew"])
            clock.now += 50
            await asyncio.sleep(600)

    with pytest.raises(LeaseLost, match="not renewed in time"):
        asyncio.run(main())
    over.set()


def test_cancelling_the_caller_passes_through_and_releases():
    backend = MemoryLeases()
    election = Election(backend, "job", wait_time=600)

    async def main():
        started = asyncio.Event()

        async def action():
            started.set()
            await asyncio.sleep(600)

        leader = asyncio.create_task(election.run_async(action))
        await started.wait()
        waiter = asyncio.create_task(election.run_async(pytest.fail))
        await asyncio.sleep(0)
        for task in (waiter, leader):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(main())
    assert backend.snapshot() == []


@pytest.mark.parametrize("method", ["acquire", "release"])
def test_cancelling_during_a_backend_call_leaves_no_lease(method):
    go = threading.Event()
    backend = Faulty(**{method: lambda call: go.wait(60) and call()})
    election = Election(backend, "job", min_hold=600 if method == "acquire" else 0)

    async def main():
        task = asyncio.create_task(election.run_async(lambda: asyncio.sleep(0)))
        await until(lambda: backend.calls[method])
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        go.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (backend.calls["release"], backend.snapshot()) == (1, [])

    asyncio.run(main())


def test_the_actions_own_timeout_is_not_a_lost_lease():
    election = Election(MemoryLeases(), "job")
    result = asyncio.run(election.run_async(lambda: asyncio.wait_for(asyncio.sleep(600), 0.001)))
    assert type(result.error) is TimeoutError


def test_a_loss_after_the_block_cancels_nothing():
    async def main():
        async with Election(MemoryLeases(), "job").hold_async() as lease:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        return lease.lost

    assert asyncio.run(main())


def test_tasks_that_share_an_election_each_see_their_own_lease():
    election = Election(MemoryLeases(), "job", slots=2)

    async def main():
        everyone = asyncio.Barrier(3)

        async def action():
            await everyone.wait()
            return current_lease().slot

        tasks = [asyncio.create_task(election.run_async(action)) for _ in range(2)]
        await until(lambda: everyone.n_waiting == 2)
        assert await election.run_async(action) == Skipped()
        await everyone.wait()
        return set(await asyncio.gather(*tasks))

    assert asyncio.run(main()) == {Elected(0), Elected(1)}


def test_guard_keeps_a_function_async():
    election = Election(MemoryLeases(), "job")

    @election.guard
    async def double(number):
        return number * 2

    assert inspect.iscoroutinefunction(double)
    assert asyncio.run(double(4)) == 8
    with election.hold():
        assert asyncio.run(double(4)) is None
