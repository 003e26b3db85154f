"""The kinds `celery` and `kombu`: their fields, and how their targets are built and read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from outbox.endpoints.checks import json_object, one_of
from outbox.endpoints.kinds import Spec, Target
from outbox.endpoints.options import Option, checked_fields
from outbox.endpoints.urls import MASK, check_url_text, mask_broker_url
from outbox.errors import InvalidInput

ExchangeType = Literal["topic", "direct", "fanout", "headers"]
_check_type = one_of("the exchange type", ExchangeType)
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


def celery_target(broker_url: str, task: str, **given: Any) -> Target:
    fields = checked_fields(CELERY.fields, given | {"broker_url": broker_url, "task": task})
    return _target({"queue": "celery"} | fields)


def kombu_target(broker_url: str, exchange: str, **given: Any) -> Target:
    fields = checked_fields(KOMBU.fields, given | {"broker_url": broker_url, "exchange": exchange})
    # Without a routing key each message has its event's, so an empty one is a choice.
    target = _target(fields | ({"routingKey": ""} if given.get("routing_key") == "" else {}))
    if fields["exchangeType"] in ("fanout", "headers") and not read_broker(target).is_amqp:
        raise InvalidInput(
            f"a {fields['exchangeType']} exchange needs an AMQP broker, as on others its messages "
            "can vanish unnoticed: use a topic exchange"
        )
    return target


def _target(fields: dict[str, Any]) -> Target:
    secret = {"broker": fields["broker"], "transportOptions": fields.pop("transportOptions", {})}
    return Target(fields | {"broker": mask_broker_url(fields["broker"])}, secret)


def _check_url(url: str) -> str:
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
    # The first URL decides how a certificate is verified, and how a publish is confirmed.
    if any(other != scheme for other in re.findall(r";\s*([\w+]+)://", url)):
        raise InvalidInput(f"every URL of a failover list must start alike, here with {scheme}://")
    if re.search(r"[/?]\*\*\*([@;]|$)", url):
        raise InvalidInput(f"the broker URL has the mask {MASK} in it: give the whole URL")
    return url


def _name(name: str, label: str, help_: str, *, required: bool = False) -> Option:
    def check(text: object) -> str:
        if (
            not (isinstance(text, str) and text.isprintable())
            or len(text.encode()) > MAX_BROKER_NAME
        ):
            raise InvalidInput(
                f"the {label.lower()} must be printable text of up to {MAX_BROKER_NAME} bytes"
            )
        return text

    return Option(name, str, label, help_, check=check, required=required)


_URL = Option(
    "broker_url", str, "Broker", "A kombu URL, such as redis://... or amqp://...",
    required=True, changeable=True, secret=True, stored_as="broker", check=_check_url,
)  # fmt: skip
_TRANSPORT = Option(
    "transport_options", dict[str, Any], "Transport options", "For kombu's transport.",
    check=partial(json_object, "the transport options", limit=MAX_TRANSPORT_OPTIONS),
)  # fmt: skip
_SENDER = "outbox.endpoints.broker.sender:BrokerSender"

CELERY = Spec(
    summary="a task of another Celery app",
    describe=lambda shown: f"Task {shown['task']} on {shown['broker']}",
    fields=(
        _URL,
        _name("task", "Task", "The task's name.", required=True),
        _name("queue", "Queue", "The task's queue, by default celery."),
        _TRANSPORT,
    ),
    build=lambda _, **given: celery_target(**given),
    sender=_SENDER,
)
KOMBU = Spec(
    summary="an exchange on a message broker",
    describe=lambda shown: f"Exchange {shown['exchange']} on {shown['broker']}",
    fields=(
        _URL,
        _name("exchange", "Exchange", "The exchange's name.", required=True),
        Option("exchange_type", ExchangeType, "Exchange type", "Its type.", "topic", _check_type),
        _name("routing_key", "Routing key", "For every message, in place of the event's."),
        _TRANSPORT,
    ),
    build=lambda _, **given: kombu_target(**given),
    sender=_SENDER,
)
