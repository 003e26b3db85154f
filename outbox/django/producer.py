"""Publishing events and enqueueing tasks in Django's transaction."""

from typing import Any

from outbox.django.database import mongo_connection
from outbox.endpoints.handler import celery_app
from outbox.errors import ConfigurationError
from outbox.publishing import Outbox
from outbox.publishing.documents import Key

# An outbox checks the database once, so each alias keeps its own while Django keeps its client.
_outboxes: dict[str, tuple[Any, str, Outbox]] = {}


def publish(
    routing_key: str, payload: object = None, *, using: str | None = None, **options: Any
) -> str:
    """Store an event in the current atomic block, or at once outside one. Return its eventId.

    The payload may be a model instance. The options are those of `Outbox.publish`.
    """
    if "session" in options:
        raise ConfigurationError("outbox.django.publish finds Django's session: leave out session=")
    connection = mongo_connection(using)
    return _outbox(connection).publish(routing_key, payload, session=connection.session, **options)


def enqueue(
    signature: Any,
    *,
    event_id: Key | None = None,
    ordering_key: Key | None = None,
    track: bool = True,
    using: str | None = None,
) -> str:
    """Store a Celery task in the current atomic block, or at once outside one. Return its id."""
    connection = mongo_connection(using)
    return _outbox(connection).enqueue(
        signature,
        session=connection.session,
        event_id=event_id,
        ordering_key=ordering_key,
        track=track,
    )


def _outbox(connection: Any) -> Outbox:
    client, name = connection.connection, connection.settings_dict["NAME"]
    kept = _outboxes.get(connection.alias)
    if kept is None or kept[0] is not client or kept[1] != name:
        shared = celery_app.producer_settings()
        kept = _outboxes[connection.alias] = (client, name, Outbox(client[name], **shared))
    return kept[2]
