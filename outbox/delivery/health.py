"""What a batch of replies says about each endpoint: well, to be left alone, or dead."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from outbox.model.backoff import backoff
from outbox.model.delivery import new_token
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.job import Job
from outbox.model.reply import Outcome, Reply
from outbox.settings import Settings
from outbox.store import Store

log = logging.getLogger(__name__)

LONGEST_PROBE_WAIT = 30.0
_ANSWERED = (Outcome.SUCCEEDED, Outcome.DECLINED, Outcome.REJECTED)


def note_health(store: Store, settings: Settings, jobs: Iterable[Job], now: datetime) -> None:
    """`jobs` come in the order in which they ended."""
    recovered: set[str] = set()
    failures: dict[str, list[Reply]] = defaultdict(list)
    holds: dict[str, float] = {}
    gone: dict[str, Endpoint] = {}
    for job in jobs:
        endpoint, reply = job.endpoint, job.reply
        if endpoint is None or reply is None:
            continue
        if reply.outcome in _ANSWERED:
            failures.pop(endpoint.id, None)
            if endpoint.failures:
                recovered.add(endpoint.id)
        elif reply.outcome is Outcome.GONE:
            gone[endpoint.id] = endpoint
        elif reply.outcome is Outcome.FAILED:
            if not job.counted:
                failures[endpoint.id].append(reply)
            job.counted = True
            if reply.retry_after:
                holds[endpoint.id] = max(reply.retry_after, holds.get(endpoint.id, 0))
    if recovered:
        store.circuits.note_healthy(recovered)
    for endpoint_id, seconds in holds.items():
        store.circuits.hold(endpoint_id, now + timedelta(seconds=seconds))
    for endpoint in gone.values():
        _disable(store, endpoint, "it answered 410 Gone", now)
    for endpoint_id, replies in failures.items():
        endpoint = store.circuits.note_failures(endpoint_id, len(replies), replies[-1].error, now)
        if endpoint and endpoint.failures >= settings.breaker_threshold:
            _open_circuit(store, settings, endpoint, now)


def _open_circuit(store: Store, settings: Settings, endpoint: Endpoint, now: datetime) -> None:
    if endpoint.probe_at is None:
        log.warning(
            "%d failures in a row: only probes are sent until one succeeds",
            endpoint.failures,
            extra={"endpoint": endpoint.name, "tenant": endpoint.tenant},
        )
    failing_for = (now - (endpoint.failing_since or now)).total_seconds()
    # Waiting for as long as it has been failing doubles the wait with each probe.
    longest = min(settings.retry_max, LONGEST_PROBE_WAIT)
    wait = backoff(1, max(settings.retry_initial, failing_for), longest)
    probe_at = now + timedelta(seconds=wait)
    store.circuits.open_circuit(endpoint.id, settings.breaker_threshold, probe_at)
    if endpoint.kind is Kind.WEBHOOK and failing_for >= settings.disable_after:
        reason = f"every request has failed since {endpoint.failing_since:%Y-%m-%d %H:%M} UTC"
        _disable(store, endpoint, reason, now)


def _disable(store: Store, endpoint: Endpoint, reason: str, now: datetime) -> None:
    if store.circuits.disable(endpoint, reason, new_token(now)):
        log.warning(
            "disabled, because %s. Its deliveries are held until `outbox endpoint resume`",
            reason,
            extra={"endpoint": endpoint.name, "tenant": endpoint.tenant},
        )
