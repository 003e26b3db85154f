"""Several of the store's operations as one transaction."""

from collections.abc import Callable
from typing import TypeVar

import pymongo
from pymongo import WriteConcern
from pymongo.client_session import ClientSession
from pymongo.read_concern import ReadConcern

from outbox.store.collections import Collections

T = TypeVar("T")

# MongoDB ends a transaction after a minute.
_TIMEOUT = 55


def atomically(collections: Collections, work: Callable[[], T], *, commit: bool) -> T:
    """`work` may run more than once. Without `commit`, all that it wrote is taken back."""

    def run(session: ClientSession) -> T:
        # The clock's `hello` may be in a transaction, but cannot start one.
        collections.meta.find_one({"_id": "format"})
        result = work()
        if not commit:
            session.abort_transaction()
        return result

    client = collections.db.client
    with pymongo.timeout(_TIMEOUT), client.start_session() as session, session.bind(False):
        return session.with_transaction(run, ReadConcern("local"), WriteConcern("majority"))
