"""One database, opened: the named operations, grouped by what they act on."""

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Self

import pymongo
from pymongo import MongoClient
from pymongo.database import Database
from pymongo.errors import ConfigurationError as InvalidMongoOptions

from outbox.errors import ConfigurationError
from outbox.leader import MongoLeases
from outbox.settings import Settings
from outbox.store.catalog.allowances import Allowances
from outbox.store.catalog.audit_log import AuditLog
from outbox.store.catalog.backfills import Backfills
from outbox.store.catalog.circuits import Circuits
from outbox.store.catalog.configuration import BindingCatalog, ExchangeCatalog, QueueCatalog
from outbox.store.catalog.endpoints import Endpoints
from outbox.store.catalog.event_types import EventTypeCatalog
from outbox.store.catalog.routes import Routes
from outbox.store.catalog.sources import Sources
from outbox.store.catalog.tenants import Tenants
from outbox.store.catalog.tokens import Tokens
from outbox.store.clock import ServerClock
from outbox.store.collections import Collections
from outbox.store.deliveries.attempts import Attempts
from outbox.store.deliveries.browse import DeliveryBrowser
from outbox.store.deliveries.queries import DeliveryQueries
from outbox.store.deliveries.states import DeliveryStates
from outbox.store.erasure import Erasure
from outbox.store.events.browse import EventBrowser
from outbox.store.events.locks import EventLocks
from outbox.store.events.queries import EventQueries
from outbox.store.events.retention import Retention
from outbox.store.events.states import EventStates
from outbox.store.monitoring.stats import Stats
from outbox.store.monitoring.workers import Workers
from outbox.store.schema import Schema
from outbox.store.shards import Shards
from outbox.store.task_queries import TaskQueries
from outbox.store.tasks import Tasks
from outbox.threads import DaemonThreads

_CLOSE_TIMEOUT_SECONDS = 1.0


class Store:
    """Safe to share between threads. Making one opens no connection."""

    def __init__(
        self, db: Database[Any], settings: Settings, *, in_transaction: bool = False
    ) -> None:
        collections = Collections(db, settings.collection_prefix, in_transaction=in_transaction)
        self.collections = collections
        self.shards = shards = Shards(collections)
        self.clock = ServerClock(collections)
        self._threads = DaemonThreads("outbox-overlap")
        self.schema = Schema(collections)
        self.events = EventStates(collections, shards)
        self.event_queries = EventQueries(collections, shards)
        self.event_locks = EventLocks(collections, shards)
        self.event_browser = EventBrowser(collections)
        self.retention = Retention(collections, shards)
        self.deliveries = DeliveryStates(collections, shards)
        self.delivery_queries = DeliveryQueries(collections, shards)
        self.delivery_browser = DeliveryBrowser(collections)
        self.attempts = Attempts(collections)
        self.endpoints = Endpoints(collections)
        self.tasks = Tasks(collections, shards)
        self.allowances = Allowances(collections)
        self.task_queries = TaskQueries(collections)
        self.circuits = Circuits(collections)
        self.exchanges = ExchangeCatalog(collections)
        self.bindings = BindingCatalog(collections)
        self.queues = QueueCatalog(collections)
        self.sources = Sources(collections)
        self.tokens = Tokens(collections)
        self.tenants = Tenants(collections)
        self.event_types = EventTypeCatalog(collections)
        self.backfills = Backfills(collections)
        self.audit_log = AuditLog(collections)
        self.erasure = Erasure(collections, shards)
        self.routes = Routes(collections)
        self.workers = Workers(collections, settings.environment)
        self.stats = Stats(collections)
        self.leases = MongoLeases(db, collection=f"{settings.collection_prefix}leases")

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        """With a client of its own, on which every call ends within OUTBOX_MONGO_TIMEOUT."""
        try:
            client: MongoClient[Any] = MongoClient(
                **settings.mongo_arguments(
                    timeoutMS=settings.mongo_timeout * 1000,
                    appname="celery-mongo-outbox",
                    connect=False,
                )
            )
            return cls(client[settings.database_name], settings)
        except (InvalidMongoOptions, ValueError) as error:
            raise ConfigurationError(
                f"OUTBOX_MONGO_URL cannot be used ({type(error).__name__}): check its host, port "
                "and options, and percent-encode the user name and password"
            ) from None

    def overlap(self, first: Callable[[], Any], *others: Callable[[], Any] | None) -> list[Any]:
        """Make independent calls at once, and return their results, with None for a None.

        An error is raised only once every call has ended, so a retry never races with its own past.
        """
        futures = [call and self._threads.submit(call) for call in others]
        try:
            result = first()
        finally:
            wait([future for future in futures if future])
        return [result, *(future and future.result() for future in futures)]

    def prepare(self) -> None:
        self.schema.prepare()

    def close(self) -> None:
        """Close the client that `connect` made."""
        # The client tries to end its sessions, and would wait 30 s for a server that is away.
        with pymongo.timeout(_CLOSE_TIMEOUT_SECONDS):
            self.collections.db.client.close()
