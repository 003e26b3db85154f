"""Starts the node with the worker, before any message is taken, and stops it after the last."""

import logging
from typing import TYPE_CHECKING, Any

import click
from celery import bootsteps

from outbox.celery.active import Row, as_rows, show_as_active
from outbox.endpoints.handler import celery_app
from outbox.errors import ConfigurationError

if TYPE_CHECKING:
    from outbox.celery.node import Node

log = logging.getLogger("outbox.worker")

_POOLS = ("celery.concurrency.thread", "celery.concurrency.solo")


class NodeStep(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool",)
    node: "Node | None" = None

    @classmethod
    def deliveries(cls) -> list[Row]:
        return as_rows(cls.node.engine.active_claims(), cls.node.hostname) if cls.node else []

    def create(self, worker: Any) -> None:
        """Refuse a pool that forks, before it has forked."""
        if worker.pool_cls.__module__ not in _POOLS:
            log.critical(
                "cannot start: the outbox needs Celery's threads pool: leave out --pool, and "
                "start a second worker to use a second core"
            )
            raise SystemExit(2)
        _warn_of_idle_options(worker)

    def start(self, worker: Any) -> None:
        from outbox.celery.node import Node  # beat and Flower do without all that it imports

        try:
            celery_app.prepare_process(worker.app.settings)
            NodeStep.node = Node(worker.app, worker.hostname)
        except ConfigurationError as error:
            log.critical("cannot start: %s", error)
            raise SystemExit(2) from None
        show_as_active(NodeStep.deliveries)

    def close(self, worker: Any) -> None:
        """Celery calls this first. Leaving the broker and the lease can then take seconds."""
        if NodeStep.node is not None:
            NodeStep.node.engine.stop_sending()

    def stop(self, worker: Any) -> None:
        self._stop(worker.app.settings.shutdown_timeout)

    def terminate(self, worker: Any) -> None:
        self._stop(0)

    def _stop(self, timeout: float) -> None:
        if NodeStep.node is not None:
            NodeStep.node.stop(timeout)


def running_node() -> "Node":
    if NodeStep.node is None:
        raise ConfigurationError("this task runs only in `celery -A outbox worker`")
    return NodeStep.node


def _warn_of_idle_options(worker: Any) -> None:
    """Celery cannot tell `--pool prefork` from its default, and quietly uses our threads."""
    if (command := click.get_current_context(silent=True)) is None:
        return
    for option in ("pool", "concurrency", "autoscale"):
        if command.get_parameter_source(option) is click.core.ParameterSource.COMMANDLINE:
            log.warning(
                "--%s does not apply to deliveries, which run on one event loop: "
                "OUTBOX_WORKER_SLOTS (%d) bounds them, and a second worker uses a second core",
                option,
                worker.app.settings.worker_slots,
            )
