"""Proves that the broker can carry the outbox's messages, or says why it cannot."""

from contextlib import suppress
from typing import Any, NamedTuple

from redis import ResponseError

from outbox.celery.transport.connection import opened, round_trip
from outbox.celery.transport.options import broker_urls, family, label
from outbox.logs import describe
from outbox.settings import Settings

_OLDEST_REDIS = (6, 2)  # the first whose RPOP takes a count
_CLUSTER = "runs in cluster mode, which Celery cannot use: use a single server, or Sentinel"
# The keys are parts of what Redis, redis-py and the TLS library say.
_CAUSES = {
    "maxmemory": "is at its maxmemory limit and refuses writes: free memory, or raise the limit",
    "read only replica": "is a read-only replica: name the primary, or use Sentinel",
    "cluster mode": _CLUSTER,
    "CERTIFICATE_VERIFY_FAILED": (
        "has a certificate that is not trusted for that name: check the host, and name a private "
        "authority in OUTBOX_CA_FILE"
    ),
}


class BrokerCheck(NamedTuple):
    label: str  # the URL without credentials
    problem: str | None  # a sentence with the cause and the fix
    reached: bool  # the broker took a connection


def check_broker(settings: Settings) -> list[BrokerCheck]:
    """Write a message through each broker of OUTBOX_BROKER_URL, and read it back."""
    checks = []
    for url in broker_urls(settings):
        problem, reached = _problem(settings, url)
        sentence = problem and f"the broker {label(url)} {problem}"
        checks.append(BrokerCheck(label(url), sentence, reached))
    return checks


def _problem(settings: Settings, url: str) -> tuple[str | None, bool]:
    connected = False
    try:
        with opened(settings, url) as connection:
            connected = True
            if family(url) != "amqp" and (unfit := _unfit_redis(connection.default_channel.client)):
                return unfit, True
            round_trip(connection, settings)
    except Exception as error:  # kombu's transports share no root error
        if known := next((cause for sign, cause in _CAUSES.items() if sign in str(error)), None):
            return known, known != _CAUSES["CERTIFICATE_VERIFY_FAILED"]
        said = describe(error)
        if connected:
            return (
                f"takes connections but not messages ({said}): check the user's "
                "permissions, and the server's memory and disk alarms"
            ), True
        return f"cannot be reached ({said}): start it, or check OUTBOX_BROKER_URL", False
    return None, True


def _unfit_redis(client: Any) -> str | None:
    server: dict[str, Any] = {}
    with suppress(ResponseError):  # a hosted Redis may forbid INFO, and the round trip still tells
        server = client.info()
    if server.get("cluster_enabled"):
        return _CLUSTER
    version = server.get("redis_version")
    if version and tuple(map(int, str(version).split(".")[:2])) < _OLDEST_REDIS:
        return f"is Redis {version}, and the outbox needs 6.2 or newer: upgrade it"
    return None
