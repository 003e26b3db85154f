"""What is inside an endpoint's `target` and its sealed secrets: see docs/storage.md.

The first half builds and changes targets, and the second reads them for the senders.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from outbox.endpoints.headers import check_endpoint_headers, is_credential
from outbox.endpoints.urls import (
    MASK,
    WebhookUrl,
    check_url_text,
    mask_broker_url,
    parse_webhook_url,
)
from outbox.errors import ConfigurationError, InvalidInput
from outbox.model.endpoint import Endpoint
from outbox.security import SecretBox
from outbox.security.guard import Networks, refusal
from outbox.security.signing import check_secret, generate_secret, receiver_key, signing_of

METHODS = ("POST", "PUT", "PATCH", "DELETE", "GET")
EXCHANGE_TYPES = ("topic", "direct", "fanout", "headers")
# No other process can read the first, and the second has no publisher confirms.
_REFUSED_TRANSPORTS = frozenset({"memory", "librabbitmq"})
MAX_OLD_KEYS = 4
MAX_BROKER_NAME = 255  # bytes, as in AMQP
MAX_TRANSPORT_OPTIONS = 8192  # characters of JSON


@dataclass(frozen=True, slots=True)
class Target:
    shown: dict[str, Any]  # stored as `target`
    secret: dict[str, Any] = field(repr=False)  # stored as `sealed`


def open_target(endpoint: Endpoint, box: SecretBox) -> Target:
    if endpoint.sealed is None:
        raise ConfigurationError("this endpoint has no sealed secrets: create it again")
    return Target(dict(endpoint.target), box.open(endpoint.id, endpoint.sealed))


def webhook_target(
    url: str,
    *,
    secret: str | None = None,
    signing: str | None = None,
    headers: Mapping[str, str] | None = None,
    method: str = "POST",
    allow_networks: Networks = (),
) -> Target:
    """`signing` defaults to what `secret` is for, and without one to "hmac"."""
    key = generate_secret(signing or "hmac") if secret is None else check_secret(secret)
    if signing not in (None, signing_of(key)):
        raise InvalidInput(
            f"the secret does not suit signing {signing!r:.40}: "
            "'hmac' takes a whsec_ secret, and 'ed25519' a whsk_ key"
        )
    return _webhook(
        url=_check_new_url(url, allow_networks),
        method=method,
        headers=check_endpoint_headers({} if headers is None else headers),
        keys=[{"key": key}],
    )


def change_webhook(
    target: Target,
    *,
    url: str | None = None,
    headers: Mapping[str, str] | None = None,
    method: str | None = None,
    allow_networks: Networks = (),
) -> Target:
    """Change what is given, and keep the signing keys. `headers` replaces the whole set.

    A URL or a header value that comes back masked, as it was shown, keeps its stored value.
    """
    parts = dict(target.secret)
    if url is not None and url != target.shown["url"]:
        parts["url"] = _check_new_url(url, allow_networks)
    if headers is not None:
        stored = {name.lower(): value for name, value in parts["headers"].items()}
        parts["headers"] = {
            name: stored.get(name.lower(), value) if value == MASK else value
            for name, value in check_endpoint_headers(headers).items()
        }
    if method is not None:
        parts["method"] = method
    return _webhook(**parts)


def rotate(target: Target, *, secret: str | None = None, overlap_until: datetime) -> Target:
    """Sign with a new key. The old keys sign too, until `overlap_until` at the latest."""
    current = target.secret["keys"][0]["key"]
    key = generate_secret(signing_of(current)) if secret is None else check_secret(secret)
    until = overlap_until.replace(tzinfo=overlap_until.tzinfo or UTC).timestamp()
    old = [
        {"key": entry["key"], "until": min(entry.get("until", until), until)}
        for entry in target.secret["keys"]
        if entry["key"] != key
    ]
    return _webhook(**{**target.secret, "keys": [{"key": key}, *old[:MAX_OLD_KEYS]]})


def verification_key(target: Target) -> str:
    """For the receiver: the `whsec_` secret, or the `whpk_` public key."""
    return receiver_key(target.secret["keys"][0]["key"])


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


def _webhook(url: str, method: str, headers: dict[str, str], keys: list[dict[str, Any]]) -> Target:
    parsed = parse_webhook_url(url)
    if not isinstance(method, str) or method.upper() not in METHODS:
        raise InvalidInput(f"method {method!r:.40} is not supported: use {', '.join(METHODS)}")
    for name, value in headers.items():
        if value == MASK:
            raise InvalidInput(f"header {name} has the mask {MASK} as its value: give the real one")
        if parsed.userinfo and name.lower() == "authorization":
            raise InvalidInput("give a user in the URL or an Authorization header, not both")
    key = keys[0]["key"]
    shown: dict[str, Any] = {
        "url": parsed.masked,
        "method": method.upper(),
        "headers": {name: MASK if is_credential(name) else text for name, text in headers.items()},
        "signing": signing_of(key),
    }
    if shown["signing"] == "ed25519":
        shown["publicKey"] = receiver_key(key)
    if len(keys) > 1:
        shown["overlapUntil"] = datetime.fromtimestamp(keys[1]["until"], UTC).isoformat()
    return Target(shown, {"url": url, "method": method.upper(), "headers": headers, "keys": keys})


def _check_new_url(url: str, allow_networks: Networks) -> str:
    parsed = parse_webhook_url(url)
    if reason := refusal(parsed.host, allow_networks):
        raise InvalidInput(reason)
    if parsed.userinfo == MASK or MASK in re.split("[?&=]", parsed.query):
        raise InvalidInput(f"the URL has the mask {MASK} for a hidden part: give the whole URL")
    return url.strip()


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
    if re.search(r"[/?]\*\*\*(@|$)", url):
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


@dataclass(frozen=True, slots=True, repr=False)
class Webhook:
    url: WebhookUrl
    method: str
    headers: Mapping[str, str]
    keys: tuple[tuple[str, float], ...]  # newest first, each with the Unix time when it stops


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


def read_webhook(target: Target) -> Webhook:
    secret = target.secret
    keys = tuple((entry["key"], entry.get("until", float("inf"))) for entry in secret["keys"])
    return Webhook(parse_webhook_url(secret["url"]), secret["method"], secret["headers"], keys)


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
