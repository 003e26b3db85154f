"""The broker: whether it carries a message, and whether it is the one that the workers use.

kombu is imported late, so that `outbox status` does not load it while all is well.
"""

from collections.abc import Collection
from dataclasses import replace
from urllib.parse import urlsplit

from outbox.errors import ConfigurationError
from outbox.ops.health.finding import Finding, ok, problem, warning
from outbox.ops.wording import first_few
from outbox.settings import Settings

_DEFAULT_PORTS = {"redis": 6379, "rediss": 6379, "amqp": 5672, "amqps": 5671}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SAME_BROKER = "Give every worker, beat and server the same OUTBOX_BROKER_URL, and restart them."
_MEANWHILE = "Events wait safely in MongoDB meanwhile."

# An address is a host, and then the scheme, the port and the path.
_Address = tuple[str | None, tuple[str, int | None, str]]


def ask_broker(settings: Settings) -> tuple[Finding, int | None]:
    """Write a message and read it back. If that works, also count the ticks that wait there."""
    from outbox.celery.transport.check import check_broker

    try:
        checks = check_broker(settings)
    except ConfigurationError as error:
        return problem("broker", "broker_unreachable", f"{error}.", _MEANWHILE), None
    faults = " ".join(
        f"{one.problem[0].upper()}{one.problem[1:]}." for one in checks if one.problem
    )
    if not (working := [one.label for one in checks if not one.problem]):
        cause = "broker_refuses" if any(one.reached for one in checks) else "broker_unreachable"
        return problem("broker", cause, faults, f"Mend the broker first. {_MEANWHILE}"), None
    finding = ok("broker", f"A test message passed through {first_few(working)}.")
    if faults:
        fix = f"Mend it before {working[0]} fails too."
        finding = warning("broker", "broker_partly_down", faults, fix)
    return finding, waiting_ticks(settings)


def waiting_ticks(settings: Settings) -> int | None:
    """Count the ticks in the broker's queue, or return None if the broker does not answer."""
    from outbox.celery.transport.connection import connect, queue_depth

    try:
        with connect(settings) as connection:
            return queue_depth(connection, settings.queue_name("poll"))
    except Exception:  # The transports of kombu share no root error.
        return None


def fills_queue(ticks: int) -> bool:
    from outbox.celery.transport.options import MAX_WAITING_TICKS

    return ticks >= MAX_WAITING_TICKS


def compare_with_workers(
    tried: Finding, settings: Settings, theirs: Collection[str], *, ticks_arrive: bool
) -> Finding:
    """`tried` is what `ask_broker` found, and `theirs` are the brokers that the workers name."""
    from outbox.celery.transport.connection import broker_label

    if tried.level == "problem":
        fix = f"The workers use {first_few(theirs)}. {tried.fix}"
        return replace(tried, fix=fix) if theirs else tried
    ours = broker_label(settings)
    others = [label for label in theirs if _addresses(label).isdisjoint(_addresses(ours))]
    if not others:
        return tried
    message = f"OUTBOX_BROKER_URL names {ours}, but workers use {first_few(others)}."
    places = {place for _, place in _addresses(ours)}
    only_by_name = all(place in places for label in others for _, place in _addresses(label))
    if only_by_name and ticks_arrive:
        fix = f"Nothing, if these are names of one server. Otherwise: {_SAME_BROKER}"
        return warning("broker", "broker_named_differently", message, fix)
    return problem("broker", "wrong_broker", message, _SAME_BROKER)


def _addresses(failover_list: str) -> set[_Address]:
    return set(map(_address, failover_list.split(";")))


def _address(label: str) -> _Address:
    """Split a broker's URL into its host and the rest, with defaults spelled out."""
    try:
        url = urlsplit(label)
        scheme = url.scheme.removeprefix("py")
        port = url.port or _DEFAULT_PORTS.get(scheme)
    except ValueError:
        return label, ("", None, "")
    path = url.path.strip("/") or ("0" if scheme.startswith("redis") else "")
    return _LOOPBACK[0] if url.hostname in _LOOPBACK else url.hostname, (scheme, port, path)
