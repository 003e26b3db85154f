import asyncio
import logging
import threading
from contextlib import contextmanager

import pytest
from prometheus_client import CollectorRegistry

from outbox.errors import InvalidInput
from outbox.leader import (
    BackendError,
    Election,
    FirstRegistered,
    MemoryLeases,
    PrometheusCollector,
    current_lease,
    election_totals,
)
from outbox.leader.campaign import CampaignRunner
from tests.leader.faulty import Faulty, down
from tests.support.waiting import wait_for


@contextmanager
def on_a_thread(election, begin, stopped):
    def action():
        begin()
        current_lease().wait_lost(600)
        stopped()
        current_lease().check()

    with election.campaign(action) as campaign:
        yield campaign


@contextmanager
def on_a_loop(election, begin, stopped):
    async def action():
        begin()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            stopped()

    async def main():
        async with election.campaign_async(action) as campaign:
            started.append(campaign)
            await asyncio.to_thread(leave.wait)

    started, leave = [], threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(main(),))
    thread.start()
    try:
        yield wait_for(lambda: started)[0]
    finally:
        leave.set()
        thread.join()


@pytest.fixture(params=[on_a_thread, on_a_loop])
def campaigning(request):
    def start(backend, name, begin=int, stopped=int, **options):
        election = Election(backend, name, lease_time=600, retry_interval=0.005, **options)
        return request.param(election, begin, stopped)

    return start


def gauge(name):
    registry = CollectorRegistry()
    registry.register(PrometheusCollector())
    return registry.get_sample_value("outbox_leader_leading", {"name": name})


def test_a_loss_stops_the_action_and_the_node_leads_again(campaigning, clock, name):
    backend, story = MemoryLeases(), []

    def begin():
        story.append(current_lease().fencing_number)

    with campaigning(backend, name, begin, lambda: story.append("stopped")) as campaign:
        wait_for(lambda: story == [1])
        assert (campaign.leading, gauge(name)) == (True, 1)
        backend._records[name]["slots"]["0"].update(owner="rival", freeAt=2**62)
        clock.now += 601
        assert not campaign.leading
        wait_for(lambda: election_totals()[name].skipped > 1)
        assert (story, gauge(name), campaign.error) == ([1, "stopped"], 0, None)
        backend.release(backend.snapshot()[0], min_hold=0)
        wait_for(lambda: story == [1, "stopped", 2])
        assert campaign.lease.fencing_number == 2
    assert election_totals()[name].lost == 1


def test_the_end_stops_the_action_before_it_releases_and_is_no_failure(campaigning, name, caplog):
    backend, holders = MemoryLeases(), []
    began = threading.Event()
    with campaigning(
        backend, name, began.set, lambda: holders.extend(backend.snapshot())
    ) as campaign:
        assert began.wait(60)
    assert (len(holders), backend.snapshot(), campaign.leading) == (1, [], False)
    assert (election_totals()[name].lost, election_totals()[name].failed) == (0, 0)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_outage_is_shown_logged_once_and_outlasted(campaigning, name, caplog):
    backend = Faulty(acquire=down)
    with campaigning(backend, name) as campaign:
        wait_for(lambda: backend.calls["acquire"] > 5)
        assert (type(campaign.error), campaign.leading) == (BackendError, False)
        backend.faults.clear()
        wait_for(lambda: campaign.leading and campaign.error is None)
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 1


@pytest.mark.parametrize("error", [KeyError("job"), asyncio.CancelledError(), SystemExit(3)])
def test_an_action_that_raises_is_logged_and_run_again(campaigning, name, caplog, error):
    errors = [error, error]

    def begin():
        if errors:
            raise errors.pop()

    with campaigning(MemoryLeases(), name, begin) as campaign:
        wait_for(lambda: (lease := campaign.lease) and lease.fencing_number == 3)
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [error, error]


def test_an_action_that_leaves_its_task_cancelled_does_not_end_the_campaign(name):
    """Before Python 3.13, a TaskGroup whose child fails also leaves a cancellation behind."""
    terms = []

    def begin():
        terms.append(current_lease().fencing_number)
        if len(terms) == 1:
            asyncio.current_task().cancel()

    election = Election(MemoryLeases(), name, lease_time=600, retry_interval=0.005)
    with on_a_loop(election, begin, int) as campaign:
        wait_for(lambda: terms == [1, 2] and campaign.leading)


def test_a_waiting_node_leaves_at_once_and_withdraws_its_candidacy(campaigning, name):
    backend = MemoryLeases()
    backend.register(name, node="older", candidate_time=600)
    with campaigning(backend, name, pytest.fail, policy=FirstRegistered(), wait_time=6000):
        wait_for(lambda: len(backend.candidates(name)) == 2)
    assert [each.node for each in backend.candidates(name)] == ["older"]


def test_a_grant_that_arrives_during_the_exit_is_released_unused(name):
    asked, ran = threading.Event(), []

    def late(call):
        asked.set()
        wait_for(leaving.is_set)
        return call()

    backend = Faulty(acquire=late)
    election = Election(backend, name)
    runner = CampaignRunner(election._options)
    leaving = runner._stopping
    with runner.on_thread(lambda: ran.append(1)):
        assert asked.wait(60)
    assert (ran, backend.calls["release"], backend.snapshot()) == ([], 1, [])


def test_the_wrong_kind_of_action_is_refused_at_once():
    election = Election(MemoryLeases(), "job")
    with pytest.raises(InvalidInput, match="campaign_async"):
        election.campaign(asyncio.sleep)
    with pytest.raises(InvalidInput, match="without calling"):
        election.campaign_async(None)
