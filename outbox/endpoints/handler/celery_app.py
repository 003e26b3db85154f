"""The application's own Celery app, in a process that runs handlers.

Celery's current app belongs to one thread, and handlers run on others. So `my_task.delay()` in a
handler uses Celery's default app, which must be the application's.
"""

import logging
import runpy
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from outbox import handlers
from outbox.errors import ConfigurationError
from outbox.model.event import Event
from outbox.model.tasks import TASKS_ENDPOINT, TASKS_EXCHANGE, TASKS_TENANT, TaskMessage
from outbox.settings import Settings

_WITH_TIMEOUTS = ("redis", "sentinel", "amqp", "pyamqp")


class Location(NamedTuple):
    """Where another process finds the app."""

    module: str
    attribute: str
    script: str | None  # the file, if the module is `__main__`
    includes: tuple[str, ...]  # from the worker's --include


installed: Any = None  # the app that was given to `install`
location: Location | None = None  # set in a process that has loaded the app from there


def hand_over(event: Event) -> None:
    """Send a task that is not tracked to the app's broker."""
    from celery.canvas import Signature
    from kombu import serialization
    from kombu.utils import json

    if event.tenant == TASKS_TENANT:  # Release 0.2 stored the signature.
        accepted = {*installed.conf.accept_content, installed.conf.task_serializer}
        encoding = event.headers.get("celery-content-encoding")
        accept = serialization.prepare_accept_content(accepted)
        plain = serialization.loads(event.body, event.content_type, encoding, accept=accept)
        Signature.from_dict(plain, app=installed).apply_async()
        return
    message = TaskMessage.decode(event.body)
    envelope = json.loads(message.envelope)
    route, properties = envelope.pop("delivery_info"), envelope.pop("properties")
    queues = installed.amqp.queues
    if message.queue and message.queue not in queues:
        route = {"exchange": "", "routing_key": message.queue}
    declare = (
        [queues.get(message.queue) or queues.new_missing(message.queue)] if message.queue else []
    )
    with installed.producer_or_acquire() as producer:
        producer.publish(
            message.body,
            **properties | envelope | route,
            declare=declare,
            retry=True,
            retry_policy=installed.conf.task_publish_retry_policy,
        )


TASK_HANDLER = handlers.Handler(TASKS_ENDPOINT, hand_over, ("#",), TASKS_EXCHANGE, TASKS_TENANT)


def adopt(app: Any, settings: Mapping[str, Any]) -> None:
    global installed
    installed, app.outbox_settings = app, settings
    handlers.declared[TASK_HANDLER.key] = TASK_HANDLER


def producer_settings() -> dict[str, Any]:
    """Return those keywords of `install` on which producers and workers must agree."""
    given = getattr(installed, "outbox_settings", {})
    return {name: given[name] for name in ("collection_prefix", "max_payload") if name in given}


def locate(app: Any, includes: Iterable[str]) -> Location:
    """Find a module that holds the app. A script is the last choice, as it would run again."""
    modules = sorted(sys.modules.copy().items(), key=lambda item: item[0].startswith("__m"))
    for name, module in modules:
        if name.partition(".")[0] in ("celery", "outbox"):
            continue
        for attribute, value in list(getattr(module, "__dict__", {}).items()):
            if value is app:
                script = module.__file__ if name.startswith("__m") else None
                return Location(name, attribute, script, tuple(includes))
    raise ConfigurationError(
        "the outbox runs in a process of its own, which must import your Celery app: keep the "
        "app in a variable at the top level of a module"
    )


def load(where: Location) -> Any:
    """Import the app with its task modules, and set it up as for one of its pool's processes."""
    from celery import signals

    global location
    if where.script:
        app = runpy.run_path(where.script, run_name="__mp_main__")[where.attribute]
    else:
        app = getattr(import_module(where.module), where.attribute)
    location = where
    adopt(app, getattr(app, "outbox_settings", {}))
    app.set_current()
    app.loader.import_default_modules()
    for module in where.includes:
        app.loader.import_task_module(module)
    signals.worker_process_init.send(sender=None)
    return app


def prepare_process(
    settings: Settings, of_parent: Iterable[str] = ()
) -> dict[str, handlers.Handler]:
    """Import the handlers into a process of the outbox's own, and give them the app."""
    from celery import current_app

    handlers.load_handlers(settings.handlers, settings.handler_path, of_parent)
    if installed:
        if location is None:  # a handler's module has imported the app, but maybe not its tasks
            installed.loader.import_default_modules()
        _confirm_hand_overs(installed, settings.broker_timeout)
    (installed or current_app).set_default()
    # Django's LOGGING, like any dictConfig, by default disables the loggers that exist already.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("outbox."):
            logging.getLogger(name).disabled = False
    return dict(handlers.declared)


def _confirm_hand_overs(app: Any, timeout: float) -> None:
    """A hand-over must wait for the broker's word, and must not wait for ever."""
    if not str(app.conf.broker_write_url or "amqp").lstrip("['").startswith(_WITH_TIMEOUTS):
        return  # Other transports, such as SQLAlchemy, refuse options that they do not know.
    options = app.conf.broker_transport_options
    options["confirm_publish"] = True
    for name in ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"):
        options.setdefault(name, timeout)
    # A task that was sent during the imports has opened pools with the options of that time.
    app._pool = app.amqp._producer_pool = None


def no_app_for(task: str) -> ConfigurationError:
    return ConfigurationError(
        f"the task {task} cannot be sent, because this worker does not have your Celery app: "
        "import the app in the handler's module, or run the outbox with install(app)"
    )


def refuse_tasks_without_an_app() -> None:
    """Celery would otherwise make up an app, and send to a broker on localhost."""
    from celery import Celery

    class NoApp(Celery):  # type: ignore[misc]
        def send_task(self, name: str, *_: Any, **__: Any) -> None:
            raise no_app_for(name)

    NoApp(set_as_current=True)
