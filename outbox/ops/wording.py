"""Figures and troubles as people read them, for the commands and the dashboard alike."""

from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

from outbox.model.names import DEFAULT_TENANT

if TYPE_CHECKING:
    from outbox.manage.cluster import Cluster, Disagreement, UnsupportedEndpoint, Worker
    from outbox.store.monitoring.backlog import Backlog

_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))
_MOST_NAMES = 5


def span(seconds: float) -> str:
    """Write a duration, such as `0.4s`, `42s`, `3m 5s` or `2d 1h`."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    whole = int(seconds)
    for (size, unit), (smaller, small_unit) in pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // smaller
            return f"{whole // size}{unit}" + (f" {rest}{small_unit}" if rest else "")
    return f"{whole}s"


def counted(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def some(names: Iterable[str]) -> str:
    """List the first few names in order, and count the rest."""
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMES
    return ", ".join(ordered[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def backlog_parts(backlog: "Backlog") -> str:
    return (
        f"{backlog.due} due, {backlog.held} held, {backlog.scheduled} scheduled, "
        f"{backlog.waiting} waiting in order"
    )


def endpoint_label(tenant: str, name: str) -> str:
    return name if tenant == DEFAULT_TENANT else f"{name} (tenant {tenant})"


def cluster_warnings(cluster: "Cluster") -> list[str]:
    """Say in whole sentences what is wrong with a cluster that otherwise delivers."""
    return [
        *worker_problems(cluster.workers),
        *([silence(cluster.silent_workers)] if cluster.silent_workers else []),
        *([vacancy(cluster)] if cluster.pollers and cluster.vacant_partitions else []),
        *map(disagreement, cluster.disagreements),
        *unsupported(cluster.unsupported_endpoints),
    ]


def worker_problems(workers: Iterable["Worker"]) -> list[str]:
    named = ((worker.problem, worker.name) for worker in workers if worker.problem)
    return [f"{names} cannot do the whole job, since {why}." for why, names in _by_reason(named)]


def silence(workers: Iterable["Worker"]) -> str:
    names = some(worker.name for worker in workers)
    return f"The heartbeat of {names} has stopped without a goodbye."


def vacancy(cluster: "Cluster") -> str:
    numbers = ", ".join(str(partition + 1) for partition in cluster.vacant_partitions)
    return (
        f"Nobody polls partition {numbers} of {cluster.partitions}, so some tenants' events wait."
    )


def disagreement(found: "Disagreement") -> str:
    groups = "; ".join(f"{value} on {some(names)}" for value, names in found.workers.items())
    return f"The workers differ in {found.subject}: {groups}."


def unsupported(endpoints: Iterable["UnsupportedEndpoint"]) -> list[str]:
    named = ((one.reason, endpoint_label(one.tenant, one.name)) for one in endpoints)
    return [f"Workers cannot serve {names}, since {why}." for why, names in _by_reason(named)]


def _by_reason(named: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for reason, name in named:
        names.setdefault(reason.removesuffix("."), []).append(name)
    return [(reason, some(group)) for reason, group in names.items()]
