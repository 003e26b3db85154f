"""The Celery app: our defaults, with the deployment's celeryconfig.py on top."""

import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from celery import Celery, signals
from celery.app import amqp

from outbox import logs
from outbox.celery.transport.connection import Connection, connection_options, task_queue
from outbox.celery.transport.publisher import DELIVER_TASK, POLL_TASK, RECOVER_TASK
from outbox.errors import ConfigurationError
from outbox.settings import Settings, load_settings

# Flower would otherwise show everything, without a login, on every interface.
_FLOWER_DEFAULTS = {"FLOWER_ADDRESS": "127.0.0.1", "FLOWER_MAX_TASKS": "20000"}


class Messaging(amqp.AMQP):  # type: ignore[misc]
    Connection = Connection


def defaults(settings: Settings) -> dict[str, Any]:
    url = settings.broker_url.get_secret_value()
    connection = connection_options(settings)
    return {
        # CELERY_BROKER_URL, meant for some other app, would win over `broker_url` alone.
        **dict.fromkeys(("broker_url", "broker_read_url", "broker_write_url"), url),
        "broker_transport_options": connection["transport_options"],
        "broker_use_ssl": connection["ssl"],
        "broker_connection_timeout": connection["connect_timeout"],
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,  # as when Redis is demoted to a replica
        "broker_heartbeat": 30,
        "task_queues": [task_queue(settings, task) for task in ("deliver", "poll", "recover")],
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


def deployment_overrides() -> dict[str, Any]:
    """Read CELERY_CONFIG_MODULE, else the checkout's celeryconfig.py, but never a stray one."""
    root = Path(__file__).parents[2]
    if module := os.environ.get("CELERY_CONFIG_MODULE"):
        names = vars(import_module(module))
    elif (root / "celeryconfig.py").is_file():
        names = runpy.run_path(str(root / "celeryconfig.py"))
    else:
        return {}
    return {name: value for name, value in names.items() if not name.startswith("_")}


def _route(queue: str) -> dict[str, str]:
    return {"queue": queue, "exchange": "", "routing_key": queue}


try:
    settings = load_settings()
    _configuration = defaults(settings)
except ConfigurationError as error:
    print(f"Error: {error}", file=sys.stderr)
    raise SystemExit(2) from None

for _name, _value in _FLOWER_DEFAULTS.items():
    os.environ.setdefault(_name, _value)

app = Celery("outbox", amqp=Messaging, set_as_current=False)
app.conf.update(_configuration | deployment_overrides())


@signals.after_setup_logger.connect  # type: ignore[untyped-decorator]
def _format_logs(**_: Any) -> None:
    logs.configure(settings.log_level, settings.log_format)
