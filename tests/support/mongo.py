"""MongoDB for the tests: the usual replica set, any supported version, or a sharded cluster."""

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pymongo import MongoClient

from outbox.local.binaries import MONGOD, Program, fetch
from outbox.local.ports import LOOPBACK, free_port
from outbox.local.process import Process
from outbox.local.servers import Mongod

VERSIONS = {"6.0": "6.0.*", "7.0": "7.0.*", "8.0": MONGOD.version, "newest": ">=8.1"}
DEPLOYMENTS = (*VERSIONS, "sharded")
_MEMORY = "/dev/shm"
_TEST_COMMANDS = "--setParameter=enableTestCommands=1"
# By default the files of a dropped database stay, and are checkpointed, for five minutes.
_OPTIONS = [_TEST_COMMANDS, "--setParameter=minSnapshotHistoryWindowInSeconds=5"]


@contextmanager
def mongodb(deployment=None, **options):
    """Run one of DEPLOYMENTS, or by default the mongod that `outbox dev` would."""
    with scratch_folder() as folder, ExitStack() as running:
        if deployment == "sharded":
            yield _sharded(folder, running)
        else:
            program = deployment and fetch(Program("mongod", "mongodb", VERSIONS[deployment]))
            yield running.enter_context(Mongod(folder, args=_OPTIONS, program=program, **options))


class Mongos(Process):
    def __init__(self, folder, program, config):
        self.port = free_port()
        self.url = f"mongodb://{LOOPBACK}:{self.port}"
        argv = [program, f"--configdb={config}", f"--bind_ip={LOOPBACK}", f"--port={self.port}"]
        argv += ["--nounixsocket", "--quiet", _TEST_COMMANDS]
        super().__init__("mongos", argv, log_path=folder / "mongos.log")

    def is_ready(self):
        return "Waiting for connections" in self.log


def _sharded(folder, running):
    program = fetch(MONGOD)

    servers = {}

    def replica_set(name, role):
        server = Mongod(folder / name, replica_set=name, args=[role, *_OPTIONS], program=program)
        servers[name] = running.enter_context(server)
        return f"{name}/{server.address}"

    config = replica_set("settings", "--configsvr")
    mongos = running.enter_context(Mongos(folder, program.with_name("mongos"), config))
    with MongoClient(mongos.url) as client:
        for name in ("first", "second"):
            client.admin.command("addShard", replica_set(name, "--shardsvr"))
    mongos.shards = {name: servers[name] for name in ("first", "second")}
    return mongos


@contextmanager
def scratch_folder():
    """A folder in memory if there is room: each new index costs MongoDB several disk flushes."""
    roomy = os.path.isdir(_MEMORY) and shutil.disk_usage(_MEMORY).free > 8 * 1024**3
    with tempfile.TemporaryDirectory(prefix="outbox-", dir=_MEMORY if roomy else None) as folder:
        yield Path(folder)
