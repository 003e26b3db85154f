"""MongoDB and Redis on loopback. Each keeps its port and its folder across restarts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pymongo import MongoClient
from pymongo.errors import ConnectionFailure, OperationFailure

from outbox.local.binaries import MONGOD, REDIS_SERVER, locate
from outbox.local.ports import LOOPBACK, free_port
from outbox.local.process import Process


class Mongod(Process):
    """A one-member replica set, or with `replica_set=None` a standalone server."""

    def __init__(
        self,
        folder: Path,
        *,
        port: int | None = None,
        replica_set: str | None = "rs0",
        cache_gb: float = 0.25,
        args: Sequence[str] = (),
        program: Path | None = None,
    ) -> None:
        self.port = port or free_port()
        self.address = f"{LOOPBACK}:{self.port}"
        self.url = f"mongodb://{self.address}"
        self.replica_set = replica_set
        data = folder / "mongodb"
        data.mkdir(parents=True, exist_ok=True)
        argv = [
            str(program or locate(MONGOD)),
            f"--dbpath={data}",
            f"--bind_ip={LOOPBACK}",
            f"--port={self.port}",
            f"--wiredTigerCacheSizeGB={cache_gb}",
            "--nounixsocket",
            "--quiet",
            "--setParameter=diagnosticDataCollectionEnabled=false",
            "--setParameter=shutdownTimeoutMillisForSignaledShutdown=100",
            *([f"--replSet={replica_set}", "--oplogSize=990"] if replica_set else []),
            *args,
        ]
        super().__init__("mongod", argv, log_path=folder / "mongod.log")

    def start(self) -> Self:
        super().start()
        if self.replica_set:
            self._form_set()
        return self

    def is_ready(self) -> bool:
        return "Waiting for connections" in self.log

    def is_primary(self) -> bool:
        try:
            return self.running and bool(self.command("hello")["isWritablePrimary"])
        except ConnectionFailure:
            return False

    def command(self, name: str, value: object = 1, **options: Any) -> dict[str, Any]:
        """Run an administrative command on this very server."""
        client: MongoClient[dict[str, Any]]
        with MongoClient(self.url, directConnection=True, serverSelectionTimeoutMS=5000) as client:
            return client.admin.command({name: value, **options})

    def stored_config(self) -> dict[str, Any] | None:
        client: MongoClient[dict[str, Any]]
        with MongoClient(self.url, directConnection=True) as client:
            return client.local["system.replset"].find_one()

    def _form_set(self) -> None:
        members = [{"_id": 0, "host": self.address}]
        config = self.stored_config()
        if config is None:
            self.command("replSetInitiate", {"_id": self.replica_set, "members": members})
        elif [member["host"] for member in config["members"]] != [self.address]:
            # The set's configuration names the port, which was another one last time.
            moved = config | {"members": members}
            self.wait_until(lambda: self._reconfigure(moved), "move to its new port")
        self.wait_until(self.is_primary, "become primary")

    def _reconfigure(self, config: dict[str, Any]) -> bool:
        try:
            self.command("replSetReconfig", config, force=True)
        except OperationFailure:  # The server is still loading the old configuration.
            return False
        return True


class Redis(Process):
    """A server that keeps nothing on disk, since the broker may be wiped at any moment."""

    def __init__(self, folder: Path, *, port: int | None = None, args: Sequence[str] = ()) -> None:
        self.port = port or free_port()
        self.url = f"redis://{LOOPBACK}:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        argv = [str(locate(REDIS_SERVER)), "--bind", LOOPBACK, "--port", str(self.port)]
        argv += ["--save", "", *args]
        super().__init__("redis", argv, log_path=folder / "redis.log", cwd=folder)

    def is_ready(self) -> bool:
        return "Ready to accept connections" in self.log
