"""Opens the database of a test, whichever of PyMongo's clients it belongs to."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from pymongo.asynchronous.database import AsyncDatabase
from pymongo.database import Database

from outbox.endpoints.handler import celery_app
from outbox.errors import ConfigurationError, InvalidEvent
from outbox.model.event import Event, parse_event
from outbox.settings import Settings, load_settings
from outbox.store import Store

AnyDatabase = Database[Any] | AsyncDatabase[Any]


@contextmanager
def opened(db: AnyDatabase, **overrides: Any) -> Iterator[tuple[Store, Settings]]:
    """The store is synchronous, so an async database is reached by a client of our own."""
    if not isinstance(db, Database | AsyncDatabase):
        raise ConfigurationError(
            f"outbox.testing cannot use this {type(db).__name__}: give a database of PyMongo's "
            "MongoClient or AsyncMongoClient, or with Django `connection.database`"
        )
    given = {name: value for name, value in overrides.items() if value is not None}
    settings = _settings_for(db, celery_app.producer_settings() | given)
    if isinstance(db, Database):
        yield Store(db, settings), settings
    else:
        with closing(Store.connect(settings)) as store:
            yield store, settings


def stored_events(store: Store, settings: Settings, *, strict: bool = True) -> Iterator[Event]:
    """Yield every event, oldest first. Unless `strict`, a malformed one is left out."""
    for document in store.event_queries.in_order():
        try:
            yield parse_event(document, max_payload=settings.max_payload)
        except InvalidEvent as error:
            if strict:
                message = f"the event {document['_id']!r} is malformed: {error}"
                raise AssertionError(message) from None


def _settings_for(db: AnyDatabase, overrides: dict[str, Any]) -> Settings:
    """Transactional handlers open a client of their own, which must reach this very database."""
    settings = load_settings(**overrides)
    if "mongo_url" in settings.given and settings.database_name == db.name:
        return settings
    servers = db.client.topology_description.server_descriptions()
    hosts = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in servers]
    direct = "?directConnection=true" if len(hosts) == 1 else ""
    return settings.changed(mongo_url=f"mongodb://{','.join(hosts)}/{db.name}{direct}")
