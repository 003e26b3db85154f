"""Two shards behind a mongos, whose data never stops moving while the run lasts."""

import random
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from bson import Int64
from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import PyMongoError

from chaos.replica_set import ReplicaSet
from chaos.servers import MONGO_ARGUMENTS
from outbox.local.binaries import MONGOD, fetch
from outbox.local.servers import Mongod
from outbox.model.names import bucket_of
from outbox.settings import Settings
from outbox.store import Store
from outbox.store.indexes import SHARD_KEYS
from outbox.store.sharding import Sharding
from tests.support.mongo import Mongos

# A shard takes a range back only once it has deleted its old copy, by default after 15 minutes.
_SHARD_ARGUMENTS = ("--shardsvr", "--setParameter=orphanCleanupDelaySecs=1", *MONGO_ARGUMENTS)
_SECONDS_BETWEEN_MOVES = 2.0


class ShardedMongo:
    """`size` is the number of members of each shard."""

    def __init__(self, stack: ExitStack, folder: Path, size: int) -> None:
        program = fetch(MONGOD)
        config = Mongod(
            folder / "config", replica_set="config", args=["--configsvr"], program=program
        )
        address = f"config/{stack.enter_context(config).address}"
        mongos = stack.enter_context(Mongos(folder, program.with_name("mongos"), address))
        self.url, self.announced = mongos.url, {mongos.port: mongos.port}
        self._client: MongoClient[Any] = stack.enter_context(MongoClient(mongos.url))
        self._shards: dict[str, ReplicaSet] = {}
        for name in ("first", "second"):
            shard = ReplicaSet(folder / name, size=size, args=_SHARD_ARGUMENTS, name=name)
            self._shards[name] = stack.enter_context(shard)
            self._client.admin.command("addShard", f"{name}/{shard.members[0].address}")
        self._turn, self._folder = 0, folder

    def next_shard(self) -> ReplicaSet:
        self._turn += 1
        return list(self._shards.values())[self._turn % len(self._shards)]

    def shard(self, stack: ExitStack, db: Database[Any], tenants: list[str]) -> None:
        """Shard the outbox beside its running workers, and begin to move its tenants."""
        Sharding(Store(db, Settings())).apply()
        ended = threading.Event()
        mover = threading.Thread(target=self._move, args=[db, tenants, ended], daemon=True)
        mover.start()
        stack.callback(ended.set)
        stack.callback(self._count_moves)

    def _move(self, db: Database[Any], tenants: list[str], ended: threading.Event) -> None:
        """The balancer brings each range back to its zone."""
        rng = random.Random(0)
        while not ended.wait(_SECONDS_BETWEEN_MOVES):
            name, bucket = rng.choice(list(SHARD_KEYS)), bucket_of(rng.choice(tenants))
            [field] = SHARD_KEYS[name]
            with suppress(PyMongoError):  # A shard is down, or the range is on its way back.
                self._client.admin.command(
                    "moveRange",
                    db[f"outbox_{name}"].full_name,
                    min={field: Int64(bucket)},
                    max={field: Int64(bucket + 1)},
                    toShard=rng.choice(list(self._shards)),
                )

    def _count_moves(self) -> None:
        moves = self._client.config.changelog.count_documents({"what": "moveChunk.commit"})
        (self._folder / "moves.txt").write_text(str(moves))
