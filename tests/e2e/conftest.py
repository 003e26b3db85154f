"""pytest-celery's setup over local processes, where it would use Docker containers."""

import pytest
from pytest_celery import (
    CeleryTestBroker,
    CeleryTestContainer,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from tests.support.stack import READY


class LocalContainer(CeleryTestContainer):
    def __init__(self, process, url=None):
        self.process = process
        self.url = url

    @property
    def name(self):
        return self.process.name

    @property
    def status(self):
        return "running" if self.process.running else "exited"

    @property
    def celeryconfig(self):
        return {"url": self.url, "host_url": self.url}

    def logs(self):
        return self.process.log

    def ready(self):
        return self.process.running


class LocalWorker(LocalContainer):
    def ready(self):
        self.process.wait_for_log(READY)
        return True


@pytest.fixture
def celery_broker(redis_server, redis_url):
    return CeleryTestBroker(LocalContainer(redis_server, redis_url))


@pytest.fixture
def celery_backend_cluster():
    """Outcomes are in MongoDB: there is no result backend."""


@pytest.fixture
def celery_worker_cluster(stack, celery_setup_app):
    workers = [CeleryTestWorker(LocalWorker(stack.worker()), celery_setup_app) for _ in range(2)]
    return CeleryWorkerCluster(*workers)
