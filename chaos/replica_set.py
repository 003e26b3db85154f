"""A replica set of several members on loopback."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from outbox.local.servers import Mongod


class _Member(Mongod):
    def _form_set(self) -> None:
        """`ReplicaSet` forms the set, for all its members at once."""


class ReplicaSet:
    """Several members, each of which can be stopped and started on its own."""

    def __init__(
        self, folder: Path, *, size: int = 3, args: Sequence[str] = (), name: str = "rs0"
    ) -> None:
        self.members: list[Mongod] = [
            _Member(folder / str(n), args=args, replica_set=name) for n in range(size)
        ]
        self.url = "mongodb://" + ",".join(member.address for member in self.members)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        for member in self.members:
            member.kill()

    def start(self) -> Self:
        for member in self.members:
            member.start()
        first = self.members[0]
        if first.stored_config() is None:
            config = {
                "_id": first.replica_set,
                "members": [{"_id": n, "host": m.address} for n, m in enumerate(self.members)],
                "settings": {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 500},
            }
            first.command("replSetInitiate", config)
        first.wait_until(self.primary, "see a primary elected")
        return self

    def primary(self) -> Mongod | None:
        return next((member for member in self.members if member.is_primary()), None)
