"""The Celery app: our defaults, with the deployment's celeryconfig.py on top."""

from typing import Any

from celery import Celery, signals
from celery.loaders.app import AppLoader

from outbox import logs
from outbox.celery import tasks
from outbox.celery.configuration import celery_overrides
from outbox.celery.step import NodeStep
from outbox.celery.transport.connection import Connection, connect, task_queue
from outbox.celery.transport.options import broker_urls, connection_arguments, label
from outbox.celery.transport.publisher import DELIVER_TASK, POLL_TASK, RECOVER_TASK
from outbox.endpoints.handler.celery_app import no_app_for
from outbox.settings import Settings


class Loader(AppLoader):  # type: ignore[misc]
    def read_configuration(self, *_: Any) -> None:
        """Under `install(app)`, CELERY_CONFIG_MODULE configures the application's app alone."""


class OutboxApp(Celery):  # type: ignore[misc]
    """`host` is the application's own app, if this one runs under `install(app)`."""

    def __init__(self, settings: Settings, host: Any = None) -> None:
        overrides = celery_overrides()
        super().__init__("outbox", loader=f"{__name__}:Loader", fixups=[], set_as_current=False)
        # CELERY_RESULT_BACKEND, meant for some other app, would win over a mere setting.
        self.backend_cls = overrides.get("result_backend") or "disabled"
        self.settings, self.host = settings, host
        self.conf.update({**defaults(settings), **overrides, **_broker(settings)})
        self.steps["worker"].add(NodeStep)
        tasks.register(self)
        if host is None:
            signals.after_setup_logger.connect(self._format_logs)

    def connection_for_write(self, url: Any = None, **options: Any) -> Connection:
        """Every connection is made alike, whatever CELERY_BROKER_URL and its kin may say."""
        return connect(self.settings, heartbeat=options.get("heartbeat"), once=False)

    connection_for_read = connection_for_write

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        """Refuse to put another task where a worker would discard it, or none would look.

        A handler's `shared_task` ends up here if the worker lacks the application's app. Only the
        deployment's own routes can say that the application reads this broker too.
        """
        if name not in (DELIVER_TASK, POLL_TASK, RECOVER_TASK):
            has_routes = celery_overrides().keys() & {"task_queues", "task_routes"}
            if NodeStep.node and name in self.tasks and not has_routes:
                raise no_app_for(name)
            queue = self.amqp.router.route(dict(options), name, args, kwargs).get("queue")
            if queue is not None and queue.name in {q.name for q in _queues(self.settings)}:
                raise no_app_for(name)
        return super().send_task(name, args, kwargs, **options)

    def _format_logs(self, **_: Any) -> None:
        logs.configure(self.settings.log_level, self.settings.log_format)


def defaults(settings: Settings) -> dict[str, Any]:
    return {
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,  # as when Redis is demoted to a replica
        # RabbitMQ is given up after two of these pass in silence.
        "broker_heartbeat": max(10, round(2 * settings.broker_timeout)),
        "task_queues": _queues(settings),
        "task_default_queue": settings.queue_name("deliver"),
        "task_routes": {
            DELIVER_TASK: _route(settings.queue_name("deliver")),
            POLL_TASK: _route(settings.queue_name("poll")),
            RECOVER_TASK: _route(settings.queue_name("recover")),
        },
        "task_ignore_result": True,
        "task_publish_retry": False,  # the next tick is the retry
        "task_default_delivery_mode": "transient",
        # Ticks carry no `expires`: a node with a wrong clock would drop them all.
        "beat_schedule": {
            POLL_TASK: {"task": POLL_TASK, "schedule": settings.poll_interval},
            RECOVER_TASK: {"task": RECOVER_TASK, "schedule": settings.recovery_interval},
        },
        "beat_scheduler": "outbox.celery.beat:Scheduler",
        "worker_consumer": "outbox.celery.consumer:Consumer",
        # The pool runs only the ticks. Deliveries run on an event loop beside it.
        "worker_pool": "threads",
        "worker_concurrency": 4,
        "worker_prefetch_multiplier": 50,
        "worker_enable_prefetch_count_reduction": False,
        "worker_cancel_long_running_tasks_on_connection_loss": True,
        "worker_send_task_events": True,
        "control_exchange": f"outbox.{settings.environment}",
        # RabbitMQ would lock out the second of two workers that share a name, as on one machine.
        "control_queue_exclusive": False,
        "control_queue_durable": True,
        "event_exchange": f"outbox.{settings.environment}.events",
    }


def _broker(settings: Settings) -> dict[str, Any]:
    """Flower shows these settings and reads some. Connections take nothing from them."""
    url = broker_urls(settings)[0]
    arguments = connection_arguments(settings, url)
    return {
        **dict.fromkeys(("broker_url", "broker_read_url", "broker_write_url"), label(url)),
        "broker_transport_options": arguments["transport_options"],
        "broker_use_ssl": arguments["ssl"],
        "broker_connection_timeout": arguments["connect_timeout"],
    }


def _queues(settings: Settings) -> list[Any]:
    return [task_queue(settings, task) for task in ("deliver", "poll", "recover")]


def _route(queue: str) -> dict[str, str]:
    return {"queue": queue, "exchange": "", "routing_key": queue}
