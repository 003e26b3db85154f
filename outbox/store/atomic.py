"""Several of the store's operations as one transaction."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

import pymongo
from pymongo import WriteConcern
from pymongo.client_session import ClientSession
from pymongo.read_concern import ReadConcern

from outbox.settings import Settings
from outbox.store.clock import ServerClock
from outbox.store.store import Store

T = TypeVar("T")

# MongoDB ends a transaction after a minute.
_TIMEOUT_SECONDS = 55


class _ClockReadOnce(ServerClock):
    """The command that asks for the time is not allowed in a transaction."""

    def now(self) -> datetime:
        return self.estimate()


class AtomicStore(Store):
    """A store for one transaction, on the connection of `store`."""

    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__(store.collections.db, settings, in_transaction=True)
        store.prepare()
        self.clock = _ClockReadOnce(self.collections)
        self.clock.now()

    def prepare(self) -> None:
        """The outer store was prepared, since a transaction cannot list or build indexes."""

    def atomically(self, work: Callable[[], T], *, commit: bool) -> T:
        """`work` may run more than once. Without `commit`, all that it wrote is taken back."""

        def run(session: ClientSession) -> T:
            result = work()
            if not commit:
                session.abort_transaction()
            return result

        client = self.collections.db.client
        with (
            pymongo.timeout(_TIMEOUT_SECONDS),
            client.start_session() as session,
            session.bind(False),
        ):
            return session.with_transaction(run, ReadConcern("local"), WriteConcern("majority"))
