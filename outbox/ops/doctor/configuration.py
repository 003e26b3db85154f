"""Endpoints that cannot be served, and settings that are each valid but work against each other."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from outbox.errors import ConfigurationError
from outbox.handlers import handler_key
from outbox.manage.cluster import Cluster
from outbox.manage.status import find_stuck_keys
from outbox.manage.tasks import count_tasks
from outbox.model.delivery import is_transform_failure
from outbox.model.endpoint import Endpoint, EndpointHealth, Kind, State
from outbox.model.tasks import TASKS_HANDLER
from outbox.ops.health.endpoints import stranded, stuck, unsupported
from outbox.ops.health.finding import Finding, ok, problem, warning
from outbox.ops.wording import counted, endpoint_label, first_few
from outbox.security.box import SecretBox
from outbox.settings import Settings
from outbox.store import Store

_SHORTEST_TOKEN = 16

_ENDPOINT_FINDINGS = {
    "sealed_under_another_key": (
        problem,
        "The keys that are set here cannot open the secrets of {}.",
        "Set OUTBOX_SECRET_KEY to the key that sealed them, or add that key to "
        "OUTBOX_OLD_SECRET_KEYS and run `outbox endpoint reseal`.",
    ),
    "handler_without_worker": (
        problem,
        "No live worker has the handler {}, so its deliveries wait.",
        "Name its module in a worker's OUTBOX_HANDLERS. If it is gone for good, run "
        "`outbox endpoint delete NAME`.",
    ),
    "sealed_under_old_key": (
        warning,
        "The secrets of {} still need a key in OUTBOX_OLD_SECRET_KEYS.",
        "Run `outbox endpoint reseal`, then remove the old key.",
    ),
    "endpoint_disabled": (
        warning,
        "Disabled, with deliveries held: {}.",
        "See why with `outbox endpoint show NAME`, then run `outbox endpoint resume NAME`.",
    ),
    "transform_failing": (
        warning,
        "The transform of {} has failed on its last events, so they were not sent.",
        "Read the error with `outbox endpoint show NAME`, mend the transform, and replay them.",
    ),
    "endpoint_refusing": (
        warning,
        "The receiver behind {} answers, but has declined its last events.",
        "Read its answer with `outbox endpoint show NAME`. It may check with the wrong secret.",
    ),
}
# Each row names two settings, and what happens when the first is above the second.
_OUT_OF_ORDER = (
    ("request_timeout", "shutdown_timeout", "a warm stop cuts off slow requests, which repeat"),
    ("retry_initial", "retry_max", "every retry waits OUTBOX_RETRY_MAX, with no backoff"),
    ("mongo_timeout", "lease_time", "one stuck call to MongoDB outlasts the leader's lease"),
    ("broker_timeout", "claim_timeout", "claims expire while one publish to the broker is stuck"),
    ("recovery_interval", "claim_timeout", "recovery is what delays the work of a crashed worker"),
    ("retry_initial", "disable_after", "a failing endpoint is disabled at its first retry"),
)


def check_endpoints(store: Store, cluster: Cluster, settings: Settings) -> list[Finding]:
    box, now = SecretBox.from_settings(settings), store.clock.now()
    handlers = {handler for worker in cluster.workers for handler in worker.handlers}
    handlers.add(TASKS_HANDLER)  # Nobody misses it until a task waits.
    findings = list(unsupported(cluster))
    if not store.schema.missing_indexes():  # MongoDB refuses a query that names a missing index.
        findings += stuck(find_stuck_keys(store, None, quick=False))
        findings += stranded(count_tasks(store)) if cluster.workers else ()
    names: defaultdict[str, list[str]] = defaultdict(list)
    total = 0
    for endpoint in store.endpoints.all():
        total += 1
        causes = list(_faults(endpoint, box, now))
        key = handler_key(endpoint.tenant, endpoint.name)
        if endpoint.kind == Kind.HANDLER and cluster.workers and key not in handlers:
            causes.append("handler_without_worker")
        for cause in causes:
            names[cause].append(endpoint_label(endpoint.tenant, endpoint.name))
    for source in store.sources.all():
        for cause in _key_faults(source["_id"], source["sealed"], box):
            names[cause].append(f"the source {endpoint_label(*source['_id'].split(':'))}")
    findings += [
        level("endpoints", cause, message.format(first_few(names[cause])), fix)
        for cause, (level, message, fix) in _ENDPOINT_FINDINGS.items()
        if cause in names
    ]
    if not total:
        fix = "Add one: `outbox endpoint add NAME URL --key PATTERN`."
        findings.append(
            warning("endpoints", "no_endpoint", "With no endpoint, events end UNROUTED.", fix)
        )
    return findings or [ok("endpoints", f"{counted(total, 'endpoint')}.")]


def _faults(endpoint: Endpoint, box: SecretBox, now: datetime) -> Iterator[str]:
    if endpoint.state is State.DISABLED:
        yield "endpoint_disabled"
    if endpoint.health(now) is EndpointHealth.REFUSING:
        is_ours = is_transform_failure(endpoint.last_error)
        yield "transform_failing" if is_ours else "endpoint_refusing"
    if endpoint.sealed is not None:
        yield from _key_faults(endpoint.id, endpoint.sealed, box)


def _key_faults(owner_id: str, sealed: bytes, box: SecretBox) -> Iterator[str]:
    try:
        box.open(owner_id, sealed)
    except ConfigurationError:
        yield "sealed_under_another_key"
    else:
        if not box.is_current(sealed):
            yield "sealed_under_old_key"


def check_settings(settings: Settings) -> list[Finding]:
    return list(_setting_warnings(settings)) or [ok("settings", "They agree with each other.")]


def check_api_token(settings: Settings) -> Finding | None:
    if settings.api_token and len(settings.api_token.get_secret_value()) < _SHORTEST_TOKEN:
        message = "OUTBOX_API_TOKEN is short enough to guess."
        return warning("settings", "weak_token", message, "Use one from `openssl rand -hex 32`.")
    return None


def _setting_warnings(settings: Settings) -> Iterator[Finding]:
    for lower, higher, effect in _OUT_OF_ORDER:
        low, high = getattr(settings, lower), getattr(settings, higher)
        if low > high:
            first, second = f"OUTBOX_{lower.upper()}", f"OUTBOX_{higher.upper()}"
            message = f"{first} ({low:g}s) is above {second} ({high:g}s), so {effect}."
            yield warning(
                "settings", "contradiction", message, f"Lower {first}, or raise {second}."
            )
    if settings.old_secret_keys and not settings.secret_key:
        message = "OUTBOX_OLD_SECRET_KEYS is set, but OUTBOX_SECRET_KEY is not."
        yield warning("settings", "contradiction", message, "Set OUTBOX_SECRET_KEY to the new key.")
    if finding := check_api_token(settings):
        yield finding
    if wide := [str(network) for network in settings.allow_networks if network.prefixlen == 0]:
        yield warning(
            "settings",
            "every_network_allowed",
            f"OUTBOX_ALLOW_NETWORKS has {first_few(wide)}: endpoints may use any internal address.",
            "List only the networks that your receivers are in.",
        )
