"""`Outbox` and `AsyncOutbox`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.client_session import ClientSession
from pymongo.database import Database

from outbox.errors import ConfigurationError, InvalidEvent
from outbox.model.fields import read_key
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, check_name
from outbox.model.tasks import TASKS_EXCHANGE, TASKS_TENANT
from outbox.publishing.documents import Draft, Key, NewEvent, Time, draft, draft_all
from outbox.publishing.steps import Steps, run, run_async
from outbox.publishing.writer import Writer
from outbox.settings import DEFAULTS, Settings, load_settings


class _Producer:
    _database_type: ClassVar[type]

    def __init__(
        self,
        db: Database[Any] | AsyncDatabase[Any],
        *,
        collection_prefix: str | None = None,
        tenant: Key = DEFAULT_TENANT,
        max_payload: int | None = None,
    ) -> None:
        """Making an outbox opens no connection. Keep it: threads or tasks may share it.

        `collection_prefix` and `max_payload` default to OUTBOX_COLLECTION_PREFIX and
        OUTBOX_MAX_PAYLOAD. `tenant` is for the events that name none.
        """
        if type(db).__module__.startswith("motor."):
            raise ConfigurationError(
                "the outbox cannot use Motor, which is deprecated: move to PyMongo's own "
                'AsyncMongoClient, as in AsyncOutbox(AsyncMongoClient()["shop"]). Until then, '
                "insert the event's document with Motor, as docs/guides/producers.md shows"
            )
        if not isinstance(db, self._database_type):
            raise ConfigurationError(
                f"{type(self).__name__} cannot use this {type(db).__name__}: give a database, as "
                'in Outbox(MongoClient()["shop"]) or AsyncOutbox(AsyncMongoClient()["shop"])'
            )
        settings = _load_only(collection_prefix=collection_prefix, max_payload=max_payload)
        self._tenant = check_name(
            "tenant", tenant if isinstance(tenant, str) else read_key("tenant", tenant)
        )
        self._max_payload = settings.max_payload
        self._writer = Writer(db, settings.collection_prefix)

    def _store(self, event: NewEvent, session: object) -> Steps[str]:
        drafted = draft(event, self._tenant, self._max_payload)
        _refuse_reserved(drafted)
        yield from self._writer.write((drafted,), session)
        return str(drafted.document["eventId"])

    def _store_all(self, events: Iterable[NewEvent], session: object) -> Steps[list[str]]:
        drafts = draft_all(events, self._tenant, self._max_payload)
        for drafted in drafts:
            _refuse_reserved(drafted)
        yield from self._writer.write(drafts, session)
        return [drafted.document["eventId"] for drafted in drafts]

    def _store_task(self, signature: Any, session: object, *options: Any) -> Steps[str]:
        from outbox.publishing.tasks import task_events  # it loads Celery

        events, task_id = task_events(signature, self._tenant, *options)
        drafts = [draft(event, self._tenant, self._max_payload) for event in events]
        for drafted in drafts:
            drafted.document["byTenant"] = False  # The migration knows a real task by this.
        yield from self._writer.write(drafts, session)
        return task_id


class Outbox(_Producer):
    """Publishes events into a database of PyMongo's `MongoClient`."""

    _database_type = Database

    def publish(
        self,
        routing_key: str,
        payload: object = None,
        *,
        session: ClientSession | None = None,
        event_id: Key | None = None,
        ordering_key: Key | None = None,
        exchange: str = DEFAULT_EXCHANGE,
        tenant: Key | None = None,
        headers: Mapping[str, str] | None = None,
        content_type: str | None = None,
        not_before: Time | None = None,
        expires_at: Time | None = None,
    ) -> str:
        """Store one event, in the transaction of `session` if it has one, and return its eventId.

        Text and bytes are sent as they are, and any other payload as JSON. If the tenant has an
        event with this `event_id` already, nothing changes. A `timedelta` counts from now.
        Raises InvalidEvent before anything is written.
        """
        event = NewEvent(
            routing_key,
            payload,
            event_id=event_id,
            ordering_key=ordering_key,
            exchange=exchange,
            tenant=tenant,
            headers=headers,
            content_type=content_type,
            not_before=not_before,
            expires_at=expires_at,
        )
        return run(self._store(event, session))

    def publish_many(
        self, events: Iterable[NewEvent], *, session: ClientSession | None = None
    ) -> list[str]:
        """Check all of up to 1,000 events, store them in order, and return their eventIds."""
        return run(self._store_all(events, session))

    def enqueue(
        self,
        signature: Any,
        *,
        session: ClientSession | None = None,
        event_id: Key | None = None,
        ordering_key: Key | None = None,
        track: bool = True,
    ) -> str:
        """Store a Celery task, such as `send_invoice.s(42)`, and return its task id.

        Once the transaction of `session` commits, the task stays in MongoDB until a worker under
        `install(app)` has run it. With `track=False` it is only handed to the app's broker. If this
        task is stored with this `event_id` already, nothing changes.
        """
        return run(self._store_task(signature, session, event_id, ordering_key, track))


class AsyncOutbox(_Producer):
    """Publishes events into a database of PyMongo's `AsyncMongoClient`."""

    _database_type = AsyncDatabase

    async def publish(
        self,
        routing_key: str,
        payload: object = None,
        *,
        session: AsyncClientSession | None = None,
        event_id: Key | None = None,
        ordering_key: Key | None = None,
        exchange: str = DEFAULT_EXCHANGE,
        tenant: Key | None = None,
        headers: Mapping[str, str] | None = None,
        content_type: str | None = None,
        not_before: Time | None = None,
        expires_at: Time | None = None,
    ) -> str:
        """See `Outbox.publish`."""
        event = NewEvent(
            routing_key,
            payload,
            event_id=event_id,
            ordering_key=ordering_key,
            exchange=exchange,
            tenant=tenant,
            headers=headers,
            content_type=content_type,
            not_before=not_before,
            expires_at=expires_at,
        )
        return await run_async(self._store(event, session))

    async def publish_many(
        self, events: Iterable[NewEvent], *, session: AsyncClientSession | None = None
    ) -> list[str]:
        """See `Outbox.publish_many`."""
        return await run_async(self._store_all(events, session))

    async def enqueue(
        self,
        signature: Any,
        *,
        session: AsyncClientSession | None = None,
        event_id: Key | None = None,
        ordering_key: Key | None = None,
        track: bool = True,
    ) -> str:
        """See `Outbox.enqueue`."""
        return await run_async(self._store_task(signature, session, event_id, ordering_key, track))


def _refuse_reserved(drafted: Draft) -> None:
    document = drafted.document
    if document["tenant"] == TASKS_TENANT or document.get("exchange") == TASKS_EXCHANGE:
        raise InvalidEvent(
            f"{TASKS_EXCHANGE!r} is reserved for enqueued tasks: use another tenant or exchange"
        )


def _load_only(**given: object) -> Settings:
    """Read the settings given as None. One that only workers use must not stop a producer."""
    others = {name: default for name, default in DEFAULTS.items() if name not in given}
    return load_settings(**others, **{name: v for name, v in given.items() if v is not None})
