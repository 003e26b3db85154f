"""Sharding the large collections, so that each shard holds one range of buckets in all three.

Zones keep a tenant's events, deliveries and attempts together. Every step may be repeated.
"""

import pymongo
from bson import Int64, MaxKey, MinKey
from pymongo.errors import OperationFailure, PyMongoError

from outbox.errors import ConfigurationError
from outbox.store.collections import Document
from outbox.store.indexes import INDEXES, SHARD_KEYS, SHARDED_INDEXES
from outbox.store.shards import LAYOUT, Partition
from outbox.store.store import Store

_TIMEOUT_SECONDS = 24 * 3600
_UNAUTHORIZED = 13


class Sharding:
    def __init__(self, store: Store) -> None:
        self._store, self._collections = store, store.collections
        self._client = store.collections.db.client

    def check_possible(self) -> None:
        """Refuse what would stop `apply` half way. This changes nothing."""
        if not self._store.shards.is_cluster:
            raise ConfigurationError(
                "--shard needs a sharded cluster, but OUTBOX_MONGO_URL names a replica set or a "
                "single server: give the address of a mongos, or leave --shard out"
            )
        if self.shards() is None:
            raise ConfigurationError(
                "this MongoDB user may not manage shards: run `outbox init --shard` as a user "
                "who also has the roles clusterManager and dbAdmin"
            )
        for name in SHARD_KEYS:
            self._check_collection(name)
        with pymongo.timeout(_TIMEOUT_SECONDS):
            odd = self._collections.events.find_one({"tenant": {"$type": "array"}}, ["_id"])
        if odd:
            raise ConfigurationError(
                f"the event with _id {odd['_id']!r:.100} has an array as its tenant, which a shard "
                "key cannot be: delete such events, and run this again"
            )

    def apply(self) -> list[str]:
        """Returns the shards. The balancer then moves what is stored already."""
        shards, admin = self.shards() or [], self._client.admin
        with pymongo.timeout(_TIMEOUT_SECONDS):
            for shard in shards:
                admin.command("addShardToZone", shard, zone=_zone(shard))
            for name, key in SHARD_KEYS.items():
                collection = self._collections.named(name)
                collection.create_indexes(SHARDED_INDEXES[name])
                for index in (model.document for model in INDEXES[name]):
                    if index.get("unique"):  # It stays for lookups. Its twin now keeps the rule.
                        loosened = {"name": index["name"], "forceNonUnique": True}
                        collection.database.command("collMod", collection.name, index=loosened)
                self._set_zones(collection.full_name, next(iter(key)), shards)
                admin.command("shardCollection", collection.full_name, key=key)
        self._collections.meta.replace_one(LAYOUT, {"count": len(shards), "names": shards}, True)
        return shards

    def shards(self) -> list[str] | None:
        """The cluster's shards, the database's primary first, or None if this user may not ask."""
        try:
            listed = self._client.admin.command("listShards")["shards"]
            database = self._client.config.databases.find_one(self._collections.db.name) or {}
        except OperationFailure as error:
            if error.code != _UNAUTHORIZED:
                raise
            return None
        names = [shard["_id"] for shard in listed if not shard.get("draining")]
        return sorted(names, key=lambda name: (name != database.get("primary"), name))

    def shards_in_use(self) -> list[str]:
        """The shards over which `apply` last spread the outbox."""
        return list((self._collections.meta.find_one(LAYOUT) or {}).get("names", ()))

    def silent_shards(self) -> list[str]:
        silent, shards = [], self.shards_in_use()
        for slot, shard in enumerate(shards):
            try:
                self._collections.deliveries.find_one(Partition(slot, len(shards)).deliveries)
            except PyMongoError:
                silent.append(shard)
        return silent

    def _check_collection(self, name: str) -> None:
        collection, key = self._collections.named(name), SHARD_KEYS[name]
        sharded = self._client.config.collections.find_one(collection.full_name) or {}
        if sharded.get("key", key) != key and not sharded.get("unsplittable"):
            raise ConfigurationError(
                f"{collection.name} is sharded by {sharded['key']}, but the outbox needs {key}: "
                "undo that with unshardCollection, and run this again"
            )
        ours = {model.document["name"] for model in INDEXES[name]}
        for index in collection.list_indexes():
            is_in_the_way = index.get("unique") and next(iter(index["key"])) not in key
            if is_in_the_way and index["name"] not in ours:
                raise ConfigurationError(
                    f"shards cannot keep the index {index['name']} on {collection.name} unique, "
                    f"since it does not start with {next(iter(key))}: drop it, and run this again"
                )

    def _set_zones(self, namespace: str, field: str, shards: list[str]) -> None:
        cuts = [Int64(Partition(n, len(shards)).buckets.start) for n in range(1, len(shards))]
        bounds = [{field: value} for value in (MinKey(), *cuts, MaxKey())]
        wanted: list[Document] = [
            {"min": bounds[n], "max": bounds[n + 1], "tag": _zone(shard)}
            for n, shard in enumerate(shards)
        ]
        present = list(self._client.config.tags.find({"ns": namespace}, {"_id": 0, "ns": 0}))
        for one in [one | {"tag": None} for one in present if one not in wanted] + wanted:
            self._client.admin.command(
                "updateZoneKeyRange", namespace, min=one["min"], max=one["max"], zone=one["tag"]
            )


def _zone(shard: str) -> str:
    return f"outbox-{shard}"
