"""The child process of a worker under `install(app)`: an outbox worker that ticks for itself."""

import logging
import os
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from celery import signals

from outbox import logs
from outbox.celery import configuration
from outbox.celery.application import OutboxApp
from outbox.celery.installing import Launch, settings_for
from outbox.celery.step import active_deliveries
from outbox.celery.transport.publisher import KombuPublisher
from outbox.endpoints.handler import celery_app
from outbox.errors import ConfigurationError
from outbox.handlers import load_handlers
from outbox.settings import Settings
from outbox.threads import start_thread

log = logging.getLogger("outbox.worker")

_PARENT_CHECK_SECONDS = 0.25
# The application connects to these for its own worker and tasks. They would fire again for ours.
_APPS_SIGNALS = (
    *("celeryd_init", "celeryd_after_setup", "import_modules", "heartbeat_sent"),
    *("worker_init", "worker_ready", "worker_shutting_down", "worker_shutdown"),
    *("task_received", "task_prerun", "task_postrun", "task_success", "task_failure"),
)
# The application's worker is the one that Flower and `celery inspect` see.
_HIDDEN_FROM_MONITORS = {"worker_enable_remote_control": False, "worker_send_task_events": False}


def main(descriptor: int, parent: int) -> int:
    pipe: Any = Connection(descriptor)
    launch: Launch = pipe.recv()
    start_thread("outbox-parent", _answer_parent, pipe, parent)

    def format_logs(**_: Any) -> None:
        logs.configure(settings.log_level, settings.log_format)

    # Ours is connected before the application's receivers, so that theirs have the last word.
    signals.after_setup_logger.connect(format_logs)
    try:
        host = celery_app.load(launch.app)
        settings, shared = settings_for(host)
        load_handlers(settings.handlers, settings.handler_path, launch.handler_modules)
        configuration.use(shared | _HIDDEN_FROM_MONITORS)
        app = OutboxApp(settings, host)
    except ConfigurationError as error:
        print(f"Error: cannot start the outbox: {error}", file=sys.stderr)
        return 2
    for name in _APPS_SIGNALS:
        signal = getattr(signals, name)
        signal.receivers.clear()
        signal.sender_receivers_cache.clear()
    for name in ("celery.apps.worker", "celery.worker.consumer"):  # "ready" would be said twice
        logging.getLogger(name).setLevel(logging.WARNING)

    def start_ticking(**_: Any) -> None:
        start_thread("outbox-poll-ticks", _tick, settings, "poll", settings.poll_interval)
        start_thread(
            "outbox-recovery-ticks", _tick, settings, "recover", settings.recovery_interval
        )

    signals.worker_ready.connect(start_ticking)
    worker = app.Worker(
        hostname=launch.hostname,
        loglevel=launch.loglevel,
        logfile=launch.logfile,
        quiet=True,
        without_heartbeat=True,
    )
    worker.start()
    signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=worker.exitcode)
    return int(worker.exitcode or 0)


def _answer_parent(pipe: Any, parent: int) -> None:
    """The pool's processes may hold the pipe open, so only the parent's id tells that it died."""
    with suppress(EOFError, OSError):
        while os.getppid() == parent:
            if pipe.poll(_PARENT_CHECK_SECONDS):
                pipe.recv()
                pipe.send(active_deliveries())
    os._exit(1)


def _tick(settings: Settings, task: Any, interval: float) -> None:
    """Ticks go through the broker, as beat's do, so a worker that is cut off cannot lead."""
    publisher = KombuPublisher(settings)
    outage = logs.Outage(log, f"send {task} ticks to the broker")
    while True:
        try:
            publisher.tick(task)
        except Exception as error:
            outage.failed(error)
            publisher.close()
        else:
            outage.ended()
        time.sleep(interval)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
