"""`install(app)`: the application's own Celery workers also run the outbox.

The worker starts the outbox as a child process, `embedded.py`, and restarts it when it ends. So a
handler that crashes takes no task with it. Enqueued tasks are run from the worker's own process.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from celery import Celery, bootsteps, signals

from outbox import handlers
from outbox.celery.transport.options import family
from outbox.children import spawn
from outbox.endpoints.handler import celery_app
from outbox.endpoints.task.spec import options_of
from outbox.errors import ConfigurationError
from outbox.model.backoff import backoff
from outbox.settings import DEFAULTS, Settings, load_settings

log = logging.getLogger("outbox.worker")

_CHECK_SECONDS = 0.5
_RESTART_SECONDS = (0.5, 30.0)
_STEADY_SECONDS = 30.0
# `celery inspect` waits one second for its answers.
_ANSWER_SECONDS = 0.5


class Launch(NamedTuple):
    """What the worker tells its child."""

    app: celery_app.Location
    hostname: str
    loglevel: int
    logfile: str | None
    handler_modules: list[str]


def install(app: Any, **settings: Any) -> None:
    """Make every worker of `app` also poll, deliver and recover, and run enqueued tasks.

    Keywords are settings by their lower-case name, such as `mongo_url`, and win over the
    environment. The broker is the app's own unless one is set. No setting of the app changes.
    """
    if not isinstance(app, Celery):
        raise ConfigurationError(f"install takes your Celery app, not a {type(app).__name__}")
    if settings.keys() - DEFAULTS.keys():
        Settings(**settings)  # raises, and names each keyword that is no setting
    celery_app.adopt(app, settings)
    app.steps["worker"].add(OutboxProcess)
    app.steps["consumer"].add(OutboxTasks)


def settings_for(app: Any) -> tuple[Settings, dict[str, Any]]:
    """Return the outbox's settings, and those of the app's Celery settings that it shares."""
    settings = load_settings(**app.outbox_settings)
    shared = {"worker_hijack_root_logger": app.conf.worker_hijack_root_logger}
    own = app.conf.broker_write_url or "amqp://localhost//"  # Celery's default
    own = own if isinstance(own, str) else ";".join(own)
    if "broker_url" not in settings.given:
        if not family(own):
            raise ConfigurationError(
                f"the app's broker is {own.partition('://')[0]:.20}, and the outbox needs Redis or "
                "RabbitMQ for its own messages: set OUTBOX_BROKER_URL"
            )
        settings = settings.changed(broker_url=own)
    if settings.broker_url.get_secret_value() == own:
        names = ("broker_transport_options", "broker_use_ssl", "broker_login_method")
        shared |= {name: app.conf[name] for name in names}
    if "mongo_url" not in settings.given and "DJANGO_SETTINGS_MODULE" in os.environ:
        from outbox.django.database import mongo_url

        if url := mongo_url():
            settings = settings.changed(mongo_url=url)
    return settings, shared


class OutboxTasks(bootsteps.StartStopStep):  # type: ignore[misc]
    """Celery stops and starts this step with each connection. The runner outlives them all."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _runner: Any = None

    def start(self, consumer: Any) -> None:
        from outbox.celery.task_runner import TaskRunner

        if consumer.pool.is_green:
            log.error(
                "enqueued tasks wait for another worker: use the prefork, threads or solo pool"
            )
            return
        if self._runner is None:
            self._runner = TaskRunner(consumer.controller)
            signals.worker_shutdown.connect(self._stop_runner)  # By then the pool has stopped.
        self._runner.attach(consumer)

    def stop(self, consumer: Any) -> None:
        if self._runner:
            self._runner.detach()

    def _stop_runner(self, **_: Any) -> None:
        self._runner.stop()


class OutboxProcess(bootsteps.StartStopStep):  # type: ignore[misc]
    requires = ("celery.worker.components:Pool", "celery.worker.components:Timer")
    _process: subprocess.Popen[bytes] | None = None
    _checks: Any = None
    _closing = False
    _crashes = 0  # in a row
    _restart_at = 0.0

    def create(self, worker: Any) -> None:
        log.disabled = False  # the application's dictConfig may have disabled it in passing
        try:
            self._settings, _ = settings_for(worker.app)
            for task in worker.app.tasks.values():
                options_of(task)
            self._location = celery_app.locate(worker.app, worker.include or ())
        except ConfigurationError as error:
            log.critical("cannot start the outbox: %s", error)
            raise SystemExit(2) from None

    def start(self, worker: Any) -> None:
        from outbox.celery.step import show_as_active

        self._launch = Launch(
            self._location,
            worker.hostname,
            worker.loglevel,
            worker.logfile,
            handlers.declaring_modules(),
        )
        self._spawn()
        self._check_with(worker.timer)
        show_as_active(self._deliveries)

    def register_with_event_loop(self, worker: Any, hub: Any) -> None:
        """Celery calls this after each reconnect to the broker, which may clear its timers."""
        self._check_with(hub.timer)

    def close(self, worker: Any) -> None:
        """Let the deliveries finish while the worker's own tasks do."""
        self._closing = True
        if self._process:
            self._process.terminate()

    def stop(self, worker: Any) -> None:
        settings = self._settings
        self._wait(settings.shutdown_timeout + 4 * settings.mongo_timeout + settings.broker_timeout)

    def terminate(self, worker: Any) -> None:
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
        self._wait(self._settings.mongo_timeout)

    def _wait(self, timeout: float) -> None:
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            self._process.kill()
            self._process.wait()

    def _check_with(self, timer: Any) -> None:
        if self._checks:
            self._checks.cancel()
        self._checks = timer.call_repeatedly(_CHECK_SECONDS, self._restart_if_ended)

    def _spawn(self) -> None:
        # Celery finds the app in the current folder, without leaving that on the path.
        env = os.environ | {"PYTHONPATH": os.pathsep.join([os.getcwd(), *sys.path])}
        self._process, link = spawn("outbox.celery.embedded", env, str(os.getpid()))
        self._pipe: Any = Connection(link.detach())
        with suppress(OSError):  # It has ended already, which the next check finds.
            self._pipe.send(self._launch)
        self._awaits_answer = False
        self._started_at = time.monotonic()

    def _restart_if_ended(self) -> None:
        from celery.worker import state

        now = time.monotonic()
        if self._closing or state.should_stop is not None:
            return
        if self._process is None:
            try:
                if now >= self._restart_at:
                    self._spawn()
            except OSError as error:  # Celery would drop its broker connection, or stop.
                self._restart_later(f"could not be started ({error})")
        elif (code := self._process.poll()) is not None:
            if now - self._started_at > _STEADY_SECONDS:
                self._crashes = 0
            self._restart_later(f"ended with code {code}")

    def _restart_later(self, reason: str) -> None:
        self._process = None
        self._pipe.close()
        self._crashes += 1
        wait = backoff(self._crashes, *_RESTART_SECONDS)
        self._restart_at = time.monotonic() + wait
        log.error("the outbox's process %s, and restarts in %.1fs", reason, wait)

    def _deliveries(self) -> list[dict[str, Any]]:
        """Ask the child what it is delivering. One that is busy or gone shows nothing."""
        with suppress(OSError, EOFError):
            if self._awaits_answer:
                if not self._pipe.poll():
                    return []
                self._pipe.recv()  # the late answer to an earlier question
            self._pipe.send("active")
            self._awaits_answer = not self._pipe.poll(_ANSWER_SECONDS)
            if not self._awaits_answer:
                return list(self._pipe.recv())
        return []
