"""What a producer finds out before its first write, apart from the caller's session."""

import logging
from contextlib import suppress
from typing import Any, Literal

from pymongo.errors import OperationFailure

from outbox.model.format import EVENT_ID_INDEX, check_collation, check_format
from outbox.publishing.steps import Steps

Server = Literal["standalone", "replica set", "mongos"]

_MAX_TIME_MS = 5000
_UNAUTHORIZED = (13, 8000)  # MongoDB's code, and Atlas's
_NO_COLLECTION = 26

log = logging.getLogger(__name__)


def preflight(events: Any, meta: Any, *, in_transaction: bool) -> Steps[Server]:
    """Refuse a newer format, check the index, and return the kind of server."""
    db = events.database
    # Without a session of its own, this check would join one that the caller has bound.
    session = db.client.start_session(causal_consistency=False)
    try:
        hello = yield db.command("hello", session=session)
        try:
            check_format((yield meta.find_one({"_id": "format"}, session=session)))
        except OperationFailure as error:
            if error.code not in _UNAUTHORIZED:  # a producer may have rights on the events alone
                raise
        with suppress(OperationFailure):  # the write works without, or will say what is wrong
            yield from _ensure_index(events, session, may_create=not in_transaction)
    finally:
        yield session.end_session()
    if hello.get("msg") == "isdbgrid":
        return "mongos"
    return "replica set" if "setName" in hello else "standalone"


def _ensure_index(events: Any, session: Any, *, may_create: bool) -> Steps[None]:
    """Create the index only along with the collection, and never beside the caller's transaction.

    On an existing collection the build would wait for every open transaction and make others
    fail meanwhile. A collection created beside a transaction makes that one's commit fail.
    """
    reply = yield events.database.command(
        {"listIndexes": events.name, "maxTimeMS": _MAX_TIME_MS},
        allowable_errors=[_NO_COLLECTION],
        session=session,
    )
    if reply["ok"]:
        indexes, wanted = reply["cursor"]["firstBatch"], EVENT_ID_INDEX.document["key"]
        check_collation(events.name, indexes)
        if any(found["key"] == wanted and found.get("unique") for found in indexes):
            return
    elif may_create:
        yield events.create_indexes([EVENT_ID_INDEX], session=session, maxTimeMS=_MAX_TIME_MS)
        return
    log.warning(
        "%s has no index on eventId yet, so publishing by event_id is slow and two concurrent "
        "calls can store one event twice: run `outbox init`, or start a worker",
        events.full_name,
    )
