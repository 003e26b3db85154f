"""Starts the node with the worker, before any message is taken, and stops it after the last."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
from celery import bootsteps
from celery.worker import control

from outbox.celery.transport.publisher import DELIVER_TASK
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
        _warn_of_unused_options(worker)

    def start(self, worker: Any) -> None:
        from outbox.celery.node import Node  # beat and Flower do without all that it imports

        try:
            NodeStep.node = Node(worker.app, worker.hostname)
        except ConfigurationError as error:
            log.critical("cannot start: %s", error)
            raise SystemExit(2) from None
        show_as_active(active_deliveries)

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


def active_deliveries() -> list[dict[str, Any]]:
    """Describe each delivery in flight with the fields that Celery gives a task."""
    if (node := NodeStep.node) is None:
        return []
    return [
        {
            "id": claim.task_id,
            "name": DELIVER_TASK,
            "type": DELIVER_TASK,
            "args": [claim.event_id, claim.delivery_id],
            "kwargs": {},
            "hostname": node.hostname,
            "time_start": None,
            "acknowledged": True,
            "delivery_info": {},
            "worker_pid": os.getpid(),
        }
        for claim in node.engine.active_claims()
    ]


def show_as_active(deliveries: Callable[[], list[dict[str, Any]]]) -> None:
    """Add the deliveries to `celery inspect active`, which knows only Celery's pool."""

    def active(state: Any, **options: Any) -> list[dict[str, Any]]:
        """List the tasks that are being executed."""
        return [*control.active(state, **options), *deliveries()]

    control.inspect_command(alias="dump_active")(active)


def _warn_of_unused_options(worker: Any) -> None:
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
