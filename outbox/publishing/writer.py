"""The producer's writes: each event once, in order, and never a duplicate key in a transaction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bson import CodecOptions, Timestamp
from pymongo import InsertOne, ReadPreference, UpdateOne, WriteConcern
from pymongo.errors import BulkWriteError, WriteError
from pymongo.read_concern import ReadConcern

from outbox import ambient
from outbox.model.fields import read_tenant, tenant_spellings
from outbox.model.format import EVENT_ID_INDEX
from outbox.publishing.documents import Draft
from outbox.publishing.preflight import Server, preflight
from outbox.publishing.steps import Steps

Document = dict[str, Any]

_DUPLICATE_KEY = 11000
_ID_CANNOT_CHANGE = 66
_NOT_STORED = {"$eq": [{"$type": "$_id"}, "missing"]}
# All upserts of one command share the `seq` of its start. If one finds that another producer has
# stored its event since, the rest would sort before that event. So it tries to replace the event,
# which MongoDB refuses because `_id` differs, and the rest go on in a new command.
_NOT_STORED_BEFORE_COMMAND = {"$or": [_NOT_STORED, {"$gte": ["$seq", "$$CLUSTER_TIME"]}]}


class Writer:
    def __init__(self, db: Any, prefix: str) -> None:
        self._db = db.with_options(
            codec_options=CodecOptions(),
            read_preference=ReadPreference.PRIMARY,
            read_concern=ReadConcern(),
            write_concern=WriteConcern(**{**db.write_concern.document, "w": "majority"}),
        )
        self._prefix = prefix
        self._events = self._db[f"{prefix}events"]
        self._meta = self._db[f"{prefix}meta"]
        # PyMongo has no public way to ask for the session of `with session.bind()`.
        self._bound_session = db.client._get_bound_session
        self._server: Server | None = None
        self._other_clients_writer: Writer | None = None

    def write(self, drafts: Sequence[Draft], session: Any) -> Steps[set[int]]:
        """Store the events that are new, and return their positions."""
        if not drafts:
            return set()
        client = self._db.client
        session = session or ambient.session_for(client) or self._bound_session()
        if session is not None and session.client is not client and session.client == client:
            return (yield from self._writer_for(session.client).write(drafts, session))
        in_transaction = session is not None and session.in_transaction
        if self._server is None:
            self._server = yield from preflight(
                self._events, self._meta, in_transaction=in_transaction
            )
        if in_transaction and len(drafts) == 1:
            return (yield from self._write_one_in_transaction(drafts[0], session))
        documents = [draft.document for draft in drafts]
        requests: dict[int, Any]
        if not any(draft.may_exist for draft in drafts):
            requests = dict(enumerate(map(InsertOne, documents)))
        elif self._server != "replica set" and not in_transaction:
            requests = yield from self._inserts_for_absent(documents, session)
        else:
            seq = _known_seq(documents, session) if in_transaction else None
            absent = _NOT_STORED if in_transaction else _NOT_STORED_BEFORE_COMMAND
            requests = {
                position: UpdateOne(self._key(one), _if_absent(one, seq, absent), upsert=True)
                for position, one in _first_of_each(documents, set())
            }
        return (yield from self._write_in_order(requests, session, in_transaction))

    def _key(self, document: Document) -> Document:
        """An upsert through mongos must name one shard, and so one spelling of the tenant."""
        exact = {"tenant": document["tenant"]} if self._server == "mongos" else {}
        return _same_event(document) | exact

    def _writer_for(self, client: Any) -> "Writer":
        """A session works only with its own client, such as the one that handlers get."""
        writer = self._other_clients_writer
        if writer is None or writer._db.client is not client:
            writer = self._other_clients_writer = Writer(client[self._db.name], self._prefix)
        return writer

    def _write_one_in_transaction(self, draft: Draft, session: Any) -> Steps[set[int]]:
        """Most calls come here. A bare command costs least, and a transaction retries no write."""
        document = draft.document
        if draft.may_exist:
            change = _if_absent(document, _known_seq((document,), session), _NOT_STORED)
            upsert = {"q": self._key(document), "u": change, "upsert": True}
            command = {"update": self._events.name, "updates": [upsert]}
        else:
            command = {"insert": self._events.name, "documents": [document]}
        reply = yield self._db.command(command, session=session)
        if errors := reply.get("writeErrors"):
            raise WriteError(errors[0]["errmsg"], errors[0]["code"], errors[0])
        return {0} if "upserted" in reply or not draft.may_exist else set()

    def _inserts_for_absent(self, documents: list[Document], session: Any) -> Steps[dict[int, Any]]:
        """A standalone server gives a `seq` to inserts alone, and a mongos's time may lag."""
        stored = yield self._events.find(
            {"$or": [_same_event(document) for document in documents]},
            {"_id": False, "eventId": True, "tenant": True},
            session=session,
        ).to_list()
        seen = {(read_tenant(found.get("tenant")), found["eventId"]) for found in stored}
        return {position: InsertOne(one) for position, one in _first_of_each(documents, seen)}

    def _write_in_order(
        self, requests: dict[int, Any], session: Any, in_transaction: bool
    ) -> Steps[set[int]]:
        new: set[int] = set()
        left = list(requests)
        while left:
            try:
                reply = yield self._events.bulk_write([requests[i] for i in left], session=session)
                result, done = reply.bulk_api_result, len(left)
            except BulkWriteError as error:
                if in_transaction or not _lost_race_for_event_id(error.details):
                    raise
                result, done = error.details, error.details["writeErrors"][0]["index"] + 1
            new.update(left[: result["nInserted"]])
            new.update(left[upserted["index"]] for upserted in result["upserted"])
            left = left[done:]
        return new


def _first_of_each(
    documents: list[Document], seen: set[tuple[str, str]]
) -> Iterator[tuple[int, Document]]:
    for position, document in enumerate(documents):
        if (key := (document["tenant"], document["eventId"])) not in seen:
            seen.add(key)
            yield position, document


def _same_event(document: Document) -> Document:
    spellings = tenant_spellings(document["tenant"])
    return {
        "eventId": document["eventId"],
        "tenant": {"$in": spellings} if len(spellings) > 1 else spellings[0],
    }


def _known_seq(documents: Sequence[Document], session: Any) -> Timestamp | None:
    """The server's time as of the session's last reply, if that is recent enough.

    It keeps the order of the session's own calls, and spares the server a pipeline. An ordering
    key needs more: another producer may have published since that reply.
    """
    if session.cluster_time is None or any("orderingKey" in document for document in documents):
        return None
    seq: Timestamp = session.cluster_time["clusterTime"]
    return seq


def _if_absent(
    document: Document, seq: Timestamp | None, absent: Document
) -> Document | list[Document]:
    if seq is not None:
        return {"$setOnInsert": document | {"seq": seq}}
    # An upsert does not fill in an empty timestamp.
    fresh = {"$mergeObjects": [{"$literal": document}, {"seq": "$$CLUSTER_TIME"}]}
    return [{"$replaceWith": {"$cond": [absent, fresh, "$$ROOT"]}}]


def _lost_race_for_event_id(result: Mapping[str, Any]) -> bool:
    if result["writeConcernErrors"]:
        return False
    error = result["writeErrors"][0]
    if error["code"] == _DUPLICATE_KEY:
        return bool(error.get("keyPattern") == EVENT_ID_INDEX.document["key"])
    return bool(error["code"] == _ID_CANNOT_CHANGE)
