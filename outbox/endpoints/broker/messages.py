"""The broker message for one event: a Celery task, or the event itself.

See docs/guides/brokers.md.
"""

import base64
import json
import uuid
from typing import Any

from outbox.endpoints.broker.spec import MAX_BROKER_NAME, Broker
from outbox.endpoints.headers import ROUTING_KEY_HEADER
from outbox.errors import TooLarge
from outbox.model.event import Event
from outbox.model.names import SOURCE_ID_PREFIX

_TASK_IDS = uuid.UUID("6f0c1d52-7b5e-4c0a-9a43-2d8e5b7f31c6")
# RabbitMQ routes by the first two, and kombu would try to decode the message by the others.
_NOT_FORWARDED = frozenset({"CC", "BCC", "compression", "__type__"})
# A Celery worker that consumes the exchange takes a task's name from this header, or else from the
# body. So the message of a token or a source names one that does not exist.
_NO_TASK = "outbox:~"


def build_message(endpoint_id: str, broker: Broker, event: Event) -> dict[str, Any]:
    """The arguments of kombu's `Producer.publish`."""
    headers = {name: text for name, text in event.headers.items() if name not in _NOT_FORWARDED}
    if broker.task is not None:
        return _task(endpoint_id, broker, event, headers)
    routing_key = event.routing_key if broker.routing_key is None else broker.routing_key
    if broker.is_amqp:
        _check_short("the webhook id", event.webhook_id)
        _check_short("the content type", event.content_type)
        _check_short("the routing key", routing_key)
        for name in headers:
            _check_short("a header name", name)
    ours = {"webhook-id": event.webhook_id, ROUTING_KEY_HEADER: event.routing_key}
    if event.by_tenant or event.event_id.startswith(SOURCE_ID_PREFIX):
        # The worker reports the task with this id as failed, and without an id it would crash.
        ours |= {"task": _NO_TASK, "id": _NO_TASK + event.webhook_id}
    return {
        "body": event.body,
        "routing_key": routing_key,
        "content_type": event.content_type or "application/octet-stream",
        "content_encoding": "binary",
        "message_id": event.webhook_id,
        "headers": {name: text for name, text in headers.items() if name.lower() not in ours}
        | ours,
    }


def _task(
    endpoint_id: str, broker: Broker, event: Event, headers: dict[str, str]
) -> dict[str, Any]:
    """Celery's message protocol 2. A Celery app would take settings from CELERY_* variables."""
    try:
        body, encoding = event.body.decode(), "utf-8"
    except UnicodeDecodeError:
        body, encoding = base64.b64encode(event.body).decode(), "base64"
    argument = {
        "webhook_id": event.webhook_id,
        "event_id": event.event_id,
        "tenant": event.tenant,
        "exchange": event.exchange,
        "routing_key": event.routing_key,
        "ordering_key": event.ordering_key,
        "content_type": event.content_type,
        "headers": headers,
        "attempt": event.attempt,
        "by_tenant": event.by_tenant,
        "body": body,
        "body_encoding": encoding,
    }
    task_id = str(uuid.uuid5(_TASK_IDS, f"{endpoint_id}/{event.webhook_id}"))
    canvas = dict.fromkeys(("callbacks", "errbacks", "chain", "chord"))
    return {
        "body": json.dumps([[argument], {}, canvas], ensure_ascii=False).encode(),
        "routing_key": broker.routing_key,
        "content_type": "application/json",
        "content_encoding": "utf-8",
        "correlation_id": task_id,
        "headers": {
            "lang": "py",
            "task": broker.task,
            "id": task_id,
            "root_id": task_id,
            "parent_id": None,
            "group": None,
            "retries": 0,
            "argsrepr": f"(<event {event.webhook_id}>,)",  # for logs and Flower: no payload
            "kwargsrepr": "{}",
            "origin": "outbox",
        },
    }


def _check_short(what: str, text: str) -> None:
    if (size := len(text.encode())) > MAX_BROKER_NAME:
        raise TooLarge(f"{what} has {size} bytes, over AMQP's limit of {MAX_BROKER_NAME}")
