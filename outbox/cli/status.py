"""`outbox init`, `status` and `doctor`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from outbox.cli import flags, output
from outbox.cli.failures import FAILED
from outbox.cli.output import Styled
from outbox.cli.session import admin, connection, without_none
from outbox.errors import ConfigurationError
from outbox.ops.wording import backlog_parts, counted, duration_text, first_few

if TYPE_CHECKING:
    from outbox.manage.cluster import Cluster, LastRun
    from outbox.manage.status import Overview

_BARS = " ▁▂▃▄▅▆▇█"
_CHART_MINUTES = 30


@click.command()
@click.option("--shard", is_flag=True, help="Spread the tenants over the shards of a cluster.")
@flags.json
def init(shard: bool) -> None:
    """Create the collections and indexes, or migrate an older format. It is safe to repeat."""
    from outbox.migration import convert_history, migrate
    from outbox.store.sharding import Sharding

    store, settings = connection()
    if shard:
        Sharding(store).check_possible()
    migrates = bool(store.schema.unconverted())
    if not migrates:
        store.schema.check_collections()
    created = sum(map(len, store.schema.missing_indexes().values()))
    with output.progress("Migrating" if migrates else "Building indexes"):
        migrate(store, settings, output.note)
        convert_history(store, settings, output.note)
        shards = Sharding(store).apply() if shard else None
    done = f"Indexes created: {created}." if created else "Nothing was missing."
    done = "It was migrated." if migrates else done
    done = f"Its tenants are spread over: {', '.join(shards)}." if shards else done
    found = {"database": settings.database_name, "indexesCreated": created, "migrated": migrates}
    output.result(
        found | without_none(shards=shards),
        f"The database {settings.database_name} is ready. {done}",
    )


@click.command()
@flags.any_tenant
def status() -> None:
    """Show the backlog, the throughput, the workers and their troubles."""
    from outbox.ops.health import troubles
    from outbox.ops.health.endpoints import stuck

    store, settings = connection()
    store.schema.check_migrated()
    found = admin().status.overview(minutes=_CHART_MINUTES)
    if output.printed_as_json(found):
        return
    cluster = found.cluster
    assert cluster, "the command line acts as the administrator"
    output.facts(_work(found) | _processes(cluster))
    if cluster.is_stalled:
        output.warn("Nothing is being delivered. `outbox doctor` names the fix.")
    for finding in troubles(store, settings, cluster):
        output.warn(finding.message)
    for finding in stuck(admin().status.stuck_keys(quick=False)):
        output.warn(finding.message)


def _work(found: "Overview") -> dict[str, object]:
    events, backlog = found.events, found.deliveries
    age, next_age = backlog.oldest_due_age, found.next_event_age
    health = [f"{count:,} {name}" for name, count in found.endpoints.items() if count]
    return {
        "Tenant": found.tenant,
        "Events": f"{events.pending} to route, {events.unrouted} unrouted, {events.failed} failed",
        "Next event": None if next_age is None else f"written {duration_text(next_age)} ago",
        "Backlog": backlog_parts(backlog),
        "Deliveries": f"{backlog.in_flight} in flight, {backlog.failed} failed",
        "Oldest due": "nothing is due" if age is None else duration_text(age),
        "Succeeded": _chart([point.succeeded for point in found.series]),
        "Failed": _chart([point.failed for point in found.series]),
        "Endpoints": ", ".join(health) or "none",
    }


def _processes(cluster: "Cluster") -> dict[str, object]:
    def last(pulse: "LastRun | None") -> object:
        return f"{duration_text(pulse.age)} ago" if pulse else Styled("never", "yellow")

    names = [worker.name for worker in cluster.workers]
    nodes = {poller.partition: poller.node for poller in cluster.pollers}
    labels = [f"Poller {n + 1}" for n in range(cluster.partitions)]
    pollers: dict[str, object] = {
        label if cluster.partitions > 1 else "Leader": nodes.get(partition, Styled("none", "red"))
        for partition, label in enumerate(labels)
    }
    return pollers | {
        "Workers": f"{len(names)}: {first_few(names)}" if names else Styled("none", "red"),
        "Last tick": last(cluster.tick),
        "Last poll": last(cluster.poll),
        "Last recovery": last(cluster.recovery),
    }


def _chart(values: Sequence[int]) -> str:
    top = max(values) or 1
    bars = "".join(_BARS[-(-value * (len(_BARS) - 1) // top)] for value in values)
    bars = bars if sys.stdout.encoding.lower().startswith("utf") else ""
    return f"{counted(sum(values), 'attempt')} in {len(values)} minutes  {bars}".rstrip()


@click.command()
@flags.json
def doctor() -> None:
    """Check the whole deployment, and name the fix for what is wrong.

    Exits with 1 if there is a problem. It changes nothing in MongoDB, and sends one
    message through the broker.
    """
    from outbox.ops.doctor import diagnose
    from outbox.ops.health.finding import problem

    try:
        with output.progress("Checking"):
            findings = diagnose(*connection())
    except ConfigurationError as error:
        fix = "Correct it in the environment or in .env. Nothing starts until then."
        findings = [problem("settings", "invalid_settings", f"{error}.", fix)]
    problems = sum(finding.level == "problem" for finding in findings)
    if not output.printed_as_json({"ok": not problems, "findings": findings}):
        for finding in findings:
            level = Styled(finding.level.ljust(9), output.state(finding.level).style)
            output.say(level, Styled(finding.check.ljust(11), "bold"), finding.message)
            if finding.fix:
                output.say(" " * 20, Styled("Fix: ", "bold"), finding.fix)
        output.say()
        output.say(f"Found {counted(problems, 'problem')}." if problems else "Found no problem.")
    sys.exit(FAILED if problems else 0)
