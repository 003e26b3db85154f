"""Endpoints and tasks that the workers cannot serve, and ordering keys that do not move."""

from collections.abc import Iterator, Sequence

from outbox.manage.cluster import Cluster
from outbox.manage.status import StuckKey
from outbox.manage.views import TaskCounts
from outbox.ops.health.finding import Finding, problem, warning
from outbox.ops.wording import by_reason, endpoint_label, first_few


def unsupported(cluster: Cluster) -> Iterator[Finding]:
    fix = "Install on the workers what they lack. Its deliveries wait meanwhile."
    endpoints = cluster.unsupported_endpoints
    for why, names in by_reason((e.reason, endpoint_label(e.tenant, e.name)) for e in endpoints):
        message = f"Workers cannot serve {names}, since {why}."
        yield problem("endpoints", "endpoint_unsupported", message, fix)


def stuck(keys: Sequence[StuckKey]) -> Iterator[Finding]:
    for has_failed, cause, state, fix in (
        (True, "key_blocked", "has failed", "Replay that delivery, or cancel it to skip it."),
        (False, "key_retrying", "is being retried", "Mend the receiver, or cancel that delivery."),
    ):
        if names := first_few(
            f"{one.key!r} at {endpoint_label(one.endpoint_tenant, one.endpoint)}"
            for one in keys
            if one.has_failed == has_failed
        ):
            message = f"These ordering keys are stuck behind a delivery that {state}: {names}."
            yield warning("endpoints", cause, message, fix)


def stranded(counts: Sequence[TaskCounts]) -> Iterator[Finding]:
    if names := first_few(f"{one.name} ({one.stranded:,})" for one in counts if one.stranded):
        yield problem(
            "endpoints",
            "tasks_without_app",
            f"No live worker can run these enqueued tasks, so they wait: {names}.",
            "Start `celery -A yourproject worker` with `install(app)`, a release that has the "
            "task, and its queue. See them with `outbox task list --state waiting`.",
        )
