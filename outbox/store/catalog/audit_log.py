"""The audit log. A TTL index removes each entry at its `expiresAt`."""

from datetime import datetime
from typing import Any, NamedTuple, NotRequired, TypedDict

from bson import ObjectId

from outbox.model.delivery import time_prefix
from outbox.model.names import EVERY_TENANT
from outbox.store.collections import BY_ID, Collections, Document, among, unset
from outbox.store.paging import Position, RowPage, TextScan, bad_cursor, walk

_AFTER_ANY_ID = "g"


class AuditRow(TypedDict):
    _id: NotRequired[str]
    at: datetime
    tenant: str
    actor: str
    actorName: NotRequired[str]
    interface: str
    action: str
    subject: str
    details: dict[str, Any]
    expiresAt: datetime
    unconfirmed: NotRequired[bool]


class AuditFilter(NamedTuple):
    action: str | None
    actor: str | None  # This is the actor, or the id or name of its token.
    endpoint: str | None

    @property
    def condition(self) -> Document:
        clauses: list[Document] = [] if self.action is None else [{"action": self.action}]
        if self.actor is not None:
            spellings = among([self.actor, f"token:{self.actor}"])
            clauses.append({"$or": [{"actor": spellings}, {"actorName": self.actor}]})
        if self.endpoint is not None:
            named = {"subject": self.endpoint, "action": {"$regex": r"^(endpoint|deliveries)\."}}
            clauses.append({"$or": [named, {"details.endpoint": self.endpoint}]})
        return {"$and": clauses} if clauses else {}


class AuditLog:
    def __init__(self, collections: Collections) -> None:
        self._entries = collections.named("audit")

    def insert(self, entry: AuditRow) -> str:
        """Return the new id. It starts with the time, so ids are in the order of the log."""
        entry_id = f"{time_prefix(entry['at'])}{ObjectId()}"
        self._entries.insert_one({"_id": entry_id, **entry})
        return entry_id

    def confirm(self, entry_id: str, details: Document) -> None:
        update = {"$set": {"details": details}, "$unset": unset("unconfirmed")}
        self._entries.update_one({"_id": entry_id}, update)

    def withdraw(self, entry_id: str) -> None:
        self._entries.delete_one({"_id": entry_id})

    def has_unconfirmed(self, tenant: str, since: datetime) -> bool:
        query = {"tenant": tenant, "_id": {"$gte": time_prefix(since)}, "unconfirmed": True}
        return self._entries.find_one(query, ["_id"]) is not None

    def page(
        self,
        tenant: str,
        wanted: AuditFilter,
        period: tuple[datetime | None, datetime | None],
        after: Position | None,
        limit: int,
    ) -> RowPage[AuditRow]:
        """The newest come first."""
        if after is not None and (len(after) != 1 or type(after[0]) is not str):
            raise bad_cursor()
        since, until = period
        owner: Document = {} if tenant == EVERY_TENANT else {"tenant": tenant}
        scan = TextScan(self._entries, "tenant" if owner else BY_ID, owner, ("_id",))
        ceiling = min([time_prefix(until) if until else _AFTER_ANY_ID, *(after or ())])
        query = owner | wanted.condition
        floor = [time_prefix(since) if since else ""]
        return walk([scan], query, None, [ceiling], limit, floor=floor, round_cursor=list)
