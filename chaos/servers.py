"""The servers of a fault run: a replica set that can be split, and either broker."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from chaos.relay import Relay
from chaos.replica_set import ReplicaSet
from outbox.local.ports import LOOPBACK
from outbox.local.process import Process
from outbox.local.servers import Redis
from tests.support.rabbitmq import RabbitMQ

MONGO_ARGUMENTS = (
    # A killed worker's open transaction holds its documents until MongoDB ends it.
    "--setParameter=transactionLifetimeLimitSeconds=4",
    # Members then tell the relay who they are.
    "--setParameter=enableTestCommands=1",
    # The members share their cores, which they would else spend on copying each write by itself,
    # on handing it between threads, and on compressing it.
    "--setParameter=oplogFetcherUsesExhaust=false",
    "--setParameter=oplogBatchDelayMillis=15",
    "--setParameter=replWriterThreadCount=1",
    "--networkMessageCompressors=disabled",
    "--wiredTigerJournalCompressor=none",
    "--wiredTigerCollectionBlockCompressor=none",
    # A member that was killed replays what it wrote since its last checkpoint.
    "--syncdelay=15",
    "--slowms=2000",
)


class Mongo(ReplicaSet):
    """With `splittable`, the members know each other by the ports of `relay`."""

    def __init__(self, stack: ExitStack, folder: Path, size: int, *, splittable: bool) -> None:
        super().__init__(folder, size=size, args=MONGO_ARGUMENTS)
        self.relay = Relay("members-link", folder, (member.port for member in self.members))
        # These are the ports that drivers learn from the set, by each member's own port.
        self.announced = {member.port: member.port for member in self.members}
        if splittable:
            self.announced = stack.enter_context(self.relay).ports
        for member in self.members:
            member.address = f"{LOOPBACK}:{self.announced[member.port]}"
            small_cache = member.argv.index("--wiredTigerCacheSizeGB=0.25")
            member.argv[small_cache] = "--wiredTigerCacheSizeGB=1"
        self.url = "mongodb://" + ",".join(member.address for member in self.members)


class Broker:
    def __init__(self, stack: ExitStack, folder: Path, kind: str) -> None:
        self._folder = folder / kind
        server = RabbitMQ(self._folder) if kind == "rabbitmq" else Redis(self._folder)
        self.process: Process = stack.enter_context(server)
        self.port: int = server.port
        self.url: str = server.url

    def wipe(self) -> None:
        """Remove what a stopped RabbitMQ has on disk. Redis keeps nothing there."""
        shutil.rmtree(self._folder / "data")
