"""Finds out why events are not moving, and names the fix. It writes nothing to MongoDB."""

from collections.abc import Iterator

from pymongo.errors import PyMongoError

from outbox.manage.cluster import read_cluster
from outbox.ops.doctor import configuration, database
from outbox.ops.health.broker import ask_broker
from outbox.ops.health.finding import Finding, skipped, warning
from outbox.ops.health.processes import Processes
from outbox.ops.wording import first_few
from outbox.settings import Settings
from outbox.store import Store

_AFTER_THE_BROKER = ("lease", "workers", "beat", "poll", "recovery", "endpoints")
_UNREADABLE = ("newer_format", "not_migrated", "missing_index", "index_conflict")


def diagnose(store: Store, settings: Settings) -> list[Finding]:
    """Run every check, each after those that it depends on."""
    broker, ticks = ask_broker(settings)
    shards: list[Finding] = []
    try:
        shards = database.check_shards(store, settings)
        findings = list(_with_mongodb(store, settings, broker, ticks))
    except PyMongoError as error:
        findings = [database.unusable(error), skipped("schema", "MongoDB"), broker]
        findings += [skipped(check, "MongoDB") for check in _AFTER_THE_BROKER]
    return [*shards, *findings, *configuration.check_settings(settings)]


def _with_mongodb(
    store: Store, settings: Settings, broker: Finding, ticks: int | None
) -> Iterator[Finding]:
    yield database.check_server(store.schema.server_hello(), settings)
    schema = database.check_schema(store, settings)
    yield from schema
    # The other checks read this format, and name the indexes that they need.
    if any(finding.cause in _UNREADABLE for finding in schema):
        yield broker
        yield from (skipped(check, "this format and its indexes") for check in _AFTER_THE_BROKER)
        return
    running = read_cluster(store, settings, store.endpoints.all())
    yield from Processes(store, settings, running, ticks).check(broker)
    yield from configuration.check_endpoints(store, running, settings)
    if tenants := store.tenants.being_erased():
        message = f"The erasure of {first_few(tenants)} has begun and not finished."
        fix = "Unless it is still running, run `outbox tenant erase NAME` again."
        yield warning("tenants", "erasure_unfinished", message, fix)
