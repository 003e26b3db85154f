"""Starts the node with the worker, before any message is taken, and stops it after the last."""

import logging
import os
from typing import TYPE_CHECKING, Any

from celery import bootsteps
from celery.worker.state import maybe_shutdown

from outbox.celery.application import settings
from outbox.errors import ConfigurationError

if TYPE_CHECKING:
    from outbox.celery.node import Node

log = logging.getLogger("outbox.worker")

_POOLS = ("celery.concurrency.thread", "celery.concurrency.solo")


class NodeStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)
    node: "Node | None" = None

    def create(self, worker: Any) -> None:
        """Refuse a pool that forks, before it has forked."""
        if worker.pool_cls.__module__ not in _POOLS:
            log.critical(
                "cannot start: the outbox needs Celery's threads pool: leave out --pool, and "
                "start a second worker to use a second core"
            )
            raise SystemExit(2)

    def start(self, worker: Any) -> None:
        from outbox.celery.node import Node  # beat and Flower do without all that it imports

        try:
            name = f"{worker.hostname}:{os.getpid()}"
            NodeStep.node = Node(worker.app, settings, name, worker.hostname, maybe_shutdown)
        except ConfigurationError as error:
            log.critical("cannot start: %s", error)
            raise SystemExit(2) from None

    def stop(self, worker: Any) -> None:
        self._stop(settings.shutdown_timeout)

    def terminate(self, worker: Any) -> None:
        self._stop(0)

    def _stop(self, timeout: float) -> None:
        if NodeStep.node is not None:
            NodeStep.node.stop(timeout)


def running_node() -> "Node":
    if NodeStep.node is None:
        raise ConfigurationError("this task runs only in `celery -A tasks worker`")
    return NodeStep.node
