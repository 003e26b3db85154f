"""One database, opened: the named operations, grouped by what they act on."""

from typing import Any, Self

from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import ConfigurationError as InvalidMongoOptions

from outbox.errors import ConfigurationError
from outbox.leader import MongoLeases
from outbox.settings import Settings
from outbox.store.clock import ServerClock
from outbox.store.collections import Collections
from outbox.store.deliveries import Deliveries
from outbox.store.endpoints import Endpoints
from outbox.store.events import Events
from outbox.store.replays import Replays
from outbox.store.retention import Retention
from outbox.store.routes import Routes
from outbox.store.runs import Runs
from outbox.store.schema import Schema
from outbox.store.settling import Settling
from outbox.store.stale import Stale
from outbox.store.stats import Stats
from outbox.store.workers import Workers


class Store:
    """Safe to share between threads. Making one opens no connection."""

    def __init__(
        self, db: Database[Any], settings: Settings, *, in_transaction: bool = False
    ) -> None:
        collections = Collections(db, settings.collection_prefix, in_transaction=in_transaction)
        self.collections = collections
        self.clock = ServerClock(collections)
        self.schema = Schema(collections)
        self.events = Events(collections)
        self.deliveries = Deliveries(collections)
        self.runs = Runs(collections)
        self.stale = Stale(collections)
        self.settling = Settling(collections)
        self.retention = Retention(collections)
        self.replays = Replays(collections)
        self.endpoints = Endpoints(collections)
        self.routes = Routes(collections)
        self.workers = Workers(collections, settings.environment)
        self.stats = Stats(collections)
        self.leases = MongoLeases(db, collection=f"{settings.collection_prefix}leases")

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        """With a client of its own, on which every call ends within OUTBOX_MONGO_TIMEOUT."""
        try:
            client: MongoClient[Any] = MongoClient(
                settings.mongo_url.get_secret_value(),
                timeoutMS=settings.mongo_timeout * 1000,
                appname="celery-mongo-outbox",
                connect=False,
            )
            return cls(client[settings.database_name], settings)
        except (InvalidMongoOptions, ValueError) as error:
            raise ConfigurationError(
                f"OUTBOX_MONGO_URL cannot be used ({type(error).__name__}): check its host, port "
                "and options, and percent-encode the user name and password"
            ) from None

    def prepare(self) -> None:
        self.schema.prepare()

    def close(self) -> None:
        """Close the client that `connect` made."""
        self.collections.db.client.close()
