"""The primary's death. Under `make compat`, test_chaos.py also demotes it and isolates it."""

import pytest

from chaos.replica_set import ReplicaSet
from tests.faults.support import holding
from tests.support.mongo import scratch_folder
from tests.support.waiting import wait_for


@pytest.fixture
def replica_set():
    with scratch_folder() as folder, ReplicaSet(folder) as members:
        yield members


@pytest.fixture
def mongo_url(replica_set):
    return f"{replica_set.url}/shop?replicaSet=rs0"


def test_nothing_is_lost_or_repeated_unrecorded_when_the_primary_dies(site, replica_set, receiver):
    workers = site.start(workers=2, lease_time=3, claim_timeout=8, request_timeout=7.9)
    primary = wait_for(replica_set.primary)
    with holding(receiver):
        site.publish(100)
        receiver.wait_for(50)
        primary.kill()

    wait_for(replica_set.primary)
    site.publish(10)
    site.wait_until_done()

    assert all(worker.running for worker in workers)
    assert {request.webhook_id for request in receiver.requests} == set(site.published)
    interrupted = site.db.outbox_attempts.count_documents({"interrupted": True})
    assert len(receiver.requests) - len(site.published) <= interrupted
    assert site.count(failures={"$gt": 0}) == 0
