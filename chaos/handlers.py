"""The handlers that the workers load: one keeps the books, and one crashes its process."""

import os
import time

from pymongo import ReturnDocument
from pymongo.client_session import ClientSession

from chaos.workload import BOOKS, CRASH_CODE, CRASHER, digest
from outbox import Event, handler


@handler(BOOKS, keys="payment", tenant="*", transactional=True, max_concurrency=6)
def book(event: Event, session: ClientSession) -> None:
    """This handler is not idempotent, on purpose: a second commit would show in the balance."""
    db = session.client.get_default_database()
    account = db.accounts.find_one_and_update(
        {"_id": f"{event.tenant}:{event.ordering_key}"},
        {"$inc": {"balance": event.json()["amount"], "entries": 1}},
        upsert=True,
        return_document=ReturnDocument.AFTER,
        session=session,
    )
    assert account is not None
    entry = {"eventId": event.event_id, "digest": digest(event.body), "place": account["entries"]}
    db.entries.insert_one(entry, session=session)


@handler(CRASHER, keys="poison", tenant="*")
def crash(event: Event) -> None:
    with open(os.environ["CHAOS_CRASHES"], "a") as notes:
        # This node's wall clock may be wrong.
        notes.write(f"{event.event_id} {os.getpid()} {time.monotonic()}\n")
    os._exit(CRASH_CODE)
