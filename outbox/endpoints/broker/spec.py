"""The kinds `celery` and `kombu`: their fields, and how their targets are built and read."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from outbox.endpoints.kinds import Spec, Target
from outbox.endpoints.options import Option
from outbox.endpoints.urls import MASK, check_url_text, mask_broker_url
from outbox.errors import InvalidInput

ExchangeType = Literal["topic", "direct", "fanout", "headers"]
EXCHANGE_TYPES = get_args(ExchangeType)
# No other process can read the first, and the second has no publisher confirms.
_REFUSED_TRANSPORTS = frozenset({"memory", "librabbitmq"})
MAX_BROKER_NAME = 255  # bytes, as in AMQP
MAX_TRANSPORT_OPTIONS = 8192  # characters of JSON


@dataclass(frozen=True, slots=True, repr=False)
class Broker:
    url: str
    transport_options: Mapping[str, Any]
    exchange: str  # empty for a task, which goes straight to its queue
    exchange_type: str
    routing_key: str | None
    task: str | None

    @property
    def is_amqp(self) -> bool:
        return self.url.startswith(("amqp://", "amqps://", "pyamqp://"))


def read_broker(target: Target) -> Broker:
    shown = target.shown
    return Broker(
        url=target.secret["broker"],
        transport_options=target.secret["transportOptions"],
        exchange=shown.get("exchange", ""),
        exchange_type=shown.get("exchangeType", "direct"),
        routing_key=shown.get("queue", shown.get("routingKey")),
        task=shown.get("task"),
    )


def celery_target(
    broker_url: str,
    task: str,
    *,
    queue: str | None = None,
    transport_options: Mapping[str, Any] | None = None,
) -> Target:
    return _broker(
        broker_url,
        transport_options,
        task=_check_broker_name("task", task),
        queue=_check_broker_name("queue", "celery" if queue is None else queue),
    )


def kombu_target(
    broker_url: str,
    exchange: str,
    *,
    exchange_type: str = "topic",
    routing_key: str | None = None,
    transport_options: Mapping[str, Any] | None = None,
) -> Target:
    """Without `routing_key`, each message has its event's."""
    if exchange_type not in EXCHANGE_TYPES:
        raise InvalidInput(
            f"exchange type {exchange_type!r:.40} is not known: use {', '.join(EXCHANGE_TYPES)}"
        )
    route = {"exchange": _check_broker_name("exchange", exchange), "exchangeType": exchange_type}
    if routing_key is not None:
        route["routingKey"] = _check_broker_name("routing key", routing_key, shortest=0)
    target = _broker(broker_url, transport_options, **route)
    if exchange_type in ("fanout", "headers") and not read_broker(target).is_amqp:
        raise InvalidInput(
            f"a {exchange_type} exchange needs an AMQP broker, as on others its messages can "
            "vanish unnoticed: use a topic exchange"
        )
    return target


def _broker(url: str, options: Mapping[str, Any] | None, **route: str) -> Target:
    from kombu.transport import TRANSPORT_ALIASES

    url = check_url_text("the broker URL", url)
    scheme, separator, _ = url.partition("://")
    if (
        not separator
        or scheme.partition("+")[0] not in TRANSPORT_ALIASES.keys() - _REFUSED_TRANSPORTS
    ):
        raise InvalidInput(
            "the broker URL must start with a kombu transport, such as redis:// or amqp://, "
            "but not memory:// or librabbitmq://"
        )
    if re.search(r"[/?]\*\*\*([@;]|$)", url):
        raise InvalidInput(f"the broker URL has the mask {MASK} in it: give the whole URL")
    try:
        text = json.dumps(dict(options or {}), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput("the transport options must be a JSON object") from None
    if len(text) > MAX_TRANSPORT_OPTIONS:
        raise InvalidInput(f"the transport options are over {MAX_TRANSPORT_OPTIONS:,} characters")
    return Target(
        {"broker": mask_broker_url(url), **route},
        {"broker": url, "transportOptions": json.loads(text)},
    )


def _check_broker_name(what: str, name: object, shortest: int = 1) -> str:
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or not shortest <= len(name.encode()) <= MAX_BROKER_NAME
    ):
        raise InvalidInput(
            f"the {what} must be printable text of {shortest} to {MAX_BROKER_NAME} bytes"
        )
    return name


_URL = Option(
    "broker_url", str, "Broker", "A kombu URL, such as redis://... or amqp://...",
    required=True, changeable=True, secret=True, stored_as="broker",
)  # fmt: skip
_TRANSPORT = Option(
    "transport_options", dict[str, Any], "Transport options", "For kombu's transport."
)
_SENDER = "outbox.endpoints.broker.sender:BrokerSender"

CELERY = Spec(
    "a task of another Celery app",
    lambda shown: f"Task {shown['task']} on {shown['broker']}",
    (
        _URL,
        Option("task", str, "Task", "The task's name.", required=True),
        Option("queue", str, "Queue", "The task's queue, by default celery."),
        _TRANSPORT,
    ),
    lambda _, **given: celery_target(**given),
    sender=_SENDER,
)
KOMBU = Spec(
    "an exchange on a message broker",
    lambda shown: f"Exchange {shown['exchange']} on {shown['broker']}",
    (
        _URL,
        Option("exchange", str, "Exchange", "The exchange's name.", required=True),
        Option("exchange_type", ExchangeType, "Exchange type", "Its type.", default="topic"),
        Option("routing_key", str, "Routing key", "For every message, in place of the event's."),
        _TRANSPORT,
    ),
    lambda _, **given: kombu_target(**given),
    sender=_SENDER,
)
