"""MongoDB, its replica set or its shards, the stored format and the indexes."""

from collections.abc import Iterator

from pymongo.errors import OperationFailure, PyMongoError

from outbox.errors import FormatError, NotMigrated
from outbox.logs import describe
from outbox.model.format import FORMAT_VERSION
from outbox.ops.health.finding import Finding, ok, problem, warning
from outbox.ops.wording import counted, first_few
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.collections import Document
from outbox.store.schema_faults import BLOCKING, find_schema_faults
from outbox.store.sharding import Sharding

_WIRE_VERSION_OF_6_0 = 17
_UNAUTHORIZED_OR_BAD_LOGIN = (13, 18)


def unusable(error: PyMongoError) -> Finding:
    if isinstance(error, OperationFailure) and error.code in _UNAUTHORIZED_OR_BAD_LOGIN:
        return problem(
            "mongodb",
            "mongodb_refuses",
            f"MongoDB refuses this user ({describe(error)}).",
            "Check the user, the password and authSource in OUTBOX_MONGO_URL. The user needs the "
            "role readWrite on the database.",
        )
    return problem(
        "mongodb",
        "mongodb_unreachable",
        f"MongoDB does not answer ({describe(error)}).",
        "Start MongoDB, or correct OUTBOX_MONGO_URL. A replica set needs a primary, and this "
        "machine must reach its members under the names that rs.conf() lists.",
    )


def check_server(hello: Document, settings: Settings) -> Finding:
    if hello["maxWireVersion"] < _WIRE_VERSION_OF_6_0:
        return problem(
            "mongodb", "old_mongodb", "MongoDB is older than 6.0.", "Upgrade it to 6.0 or later."
        )
    if hello.get("msg") == "isdbgrid":
        return ok("mongodb", f"Database {settings.database_name} on a sharded cluster.")
    if "setName" not in hello:
        return problem(
            "mongodb",
            "standalone_mongodb",
            "This mongod is standalone, so it has no transactions and no change streams: an event "
            "cannot commit together with your data.",
            "Restart it with `--replSet rs0` and run `rs.initiate()` once. One member is enough.",
        )
    members = len(hello.get("hosts", ())) + len(hello.get("passives", ()))
    found = (
        f"Database {settings.database_name} on the replica set {hello['setName']}, with "
        f"{counted(members, 'data-bearing member')}"
    )
    if hello.get("arbiters") and members < 3:
        return warning(
            "mongodb",
            "arbiter",
            f"{found} and an arbiter: while one member is down, majority writes cannot commit.",
            "Replace the arbiter with a member that holds data.",
        )
    return ok("mongodb", found + (": there is no failover." if members == 1 else "."))


def check_shards(store: Store, settings: Settings) -> list[Finding]:
    if not store.shards.is_cluster:
        return []
    sharding = Sharding(store)
    if not (used := sharding.shards_in_use()):
        return [ok("shards", "The outbox lies on one shard. `outbox init --shard` spreads it.")]
    faults = list(_shard_faults(sharding, used, settings))
    return faults or [ok("shards", f"The tenants are spread over {counted(len(used), 'shard')}.")]


def _shard_faults(sharding: Sharding, used: list[str], settings: Settings) -> Iterator[Finding]:
    if silent := sharding.silent_shards():
        message = f"These shards do not answer, so their tenants wait: {first_few(silent)}."
        yield problem("shards", "shard_unreachable", message, "Give each of them a primary.")
    if (present := sharding.shards()) and present != used:
        ours, all_shards = first_few(used), first_few(present)
        message = f"The outbox is spread over {ours}, but the cluster has {all_shards}."
        yield warning("shards", "shards_changed", message, "Run `outbox init --shard`.")
    if settings.pollers % len(used):
        yield warning(
            "shards",
            "pollers_span_shards",
            f"With {counted(settings.pollers, 'poller')} for {len(used)} shards, a shard that is "
            "down also stalls tenants of another.",
            f"Set OUTBOX_POLLERS to a multiple of {len(used)} on every worker.",
        )


def check_schema(store: Store, settings: Settings) -> list[Finding]:
    try:
        store.schema.check_migrated()
    except NotMigrated as error:
        found, _, fix = str(error).partition(": ")
        return [problem("schema", "not_migrated", f"{found.capitalize()}.", f"First {fix}.")]
    except FormatError as error:
        found, _, _ = str(error).rpartition(": ")
        fix = "Upgrade celery-mongo-outbox on this machine."
        return [problem("schema", "newer_format", f"{found.capitalize()}.", fix)]
    findings = [
        (warning if fault.cause == "ttl_index_on_finished" else problem)("schema", *fault)
        for fault in find_schema_faults(store.collections)
    ]
    # `outbox init`, which is the advice for a missing index, would only name the same fault.
    if any(finding.cause in BLOCKING for finding in findings):
        return findings
    indexes = _check_indexes(store, settings)
    return findings if findings and indexes.level == "ok" else [indexes, *findings]


def _check_indexes(store: Store, settings: Settings) -> Finding:
    prefix = settings.collection_prefix
    if not store.schema.is_initialised():
        return problem(
            "schema",
            "not_initialised",
            f"The database {settings.database_name} has no outbox with the prefix {prefix}.",
            "Run `outbox init`. If there should be one, check the database in OUTBOX_MONGO_URL, "
            "and OUTBOX_COLLECTION_PREFIX.",
        )
    missing = [
        f"{index.document['name']} on {prefix}{collection}"
        for collection, indexes in store.schema.missing_indexes().items()
        for index in indexes
    ]
    if missing:
        message = f"Missing indexes: {first_few(missing)}."
        return problem("schema", "missing_index", message, "Run `outbox init`.")
    return ok("schema", f"Format version {FORMAT_VERSION}, with every index.")
