"""For receivers: verify a webhook, and let it take effect once. See docs/guides/webhooks.md."""

import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.client_session import ClientSession
from pymongo.database import Database
from pymongo.errors import OperationFailure

from outbox.errors import BadSignature as BadSignature
from outbox.errors import ConfigurationError, InvalidInput
from outbox.model.durations import Duration, to_seconds
from outbox.model.names import DEFAULT_PREFIX, check_name
from outbox.security.providers import Verifier
from outbox.store.inbox import TRANSACTION, InboxIds

MIN_RETENTION_SECONDS = 600  # A captured request stays valid for up to ten minutes.
D = TypeVar("D", Database[Any], AsyncDatabase[Any])


@dataclass(frozen=True, slots=True)
class InboxMessage:
    """A verified request. `webhook_id` is the id that the provider gave it."""

    webhook_id: str
    body: bytes = field(repr=False)

    def json(self) -> Any:
        return json.loads(self.body) if self.body else None


class _BaseInbox(Generic[D]):
    _database_type: type

    def __init__(
        self,
        database: D,
        name: str,
        *,
        keys: str | Sequence[str],
        provider: str = "standard",
        endpoint_id: str | None = None,
        retention: Duration = "30d",
        collection: str = f"{DEFAULT_PREFIX}inbox",
        **options: str,
    ) -> None:
        """`name` keeps this sender's ids apart from others'. The providers are those of sources."""
        if not isinstance(database, self._database_type):
            raise ConfigurationError(
                "give Inbox a database of MongoClient, and AsyncInbox one of AsyncMongoClient"
            )
        self._database: D = database
        options |= {"endpoint_id": endpoint_id} if endpoint_id else {}
        self._verifier = Verifier(provider, [keys] if isinstance(keys, str) else keys, options)
        check_name("inbox", name)
        if (seconds := to_seconds(retention, "retention")) < MIN_RETENTION_SECONDS:
            raise InvalidInput(
                "retention must be 10m or more, and should outlast the sender's retries"
            )
        self._ids = InboxIds(database[collection], name, seconds)
        self._indexed = False

    def _verify(self, body: bytes, headers: Mapping[str, str]) -> InboxMessage:
        return InboxMessage(self._verifier.verify(body, headers).id, bytes(body))


class Inbox(_BaseInbox[Database[Any]]):
    _database_type = Database

    def receive(
        self,
        body: bytes,
        headers: Mapping[str, str],
        function: Callable[[InboxMessage, ClientSession], object],
    ) -> bool:
        """Run `function` in a transaction that records the id. False if it is a repeat.

        Raises BadSignature, or whatever `function` raises; then nothing is recorded.
        """
        message = self._verify(body, headers)
        if not self._indexed:
            self._ids.create_index()
            self._indexed = True

        def once(session: ClientSession) -> bool:
            if self._ids.record(message.webhook_id, session).upserted_id is None:
                return False
            _check_ran(function(message, session), session)
            return True

        with _needing_transactions(), self._database.client.start_session() as session:
            return session.with_transaction(once, **TRANSACTION)


class AsyncInbox(_BaseInbox[AsyncDatabase[Any]]):
    _database_type = AsyncDatabase

    async def receive(
        self,
        body: bytes,
        headers: Mapping[str, str],
        function: Callable[[InboxMessage, AsyncClientSession], Awaitable[object]],
    ) -> bool:
        """As `Inbox.receive`, for an async `function`."""
        message = self._verify(body, headers)
        if not self._indexed:
            await self._ids.create_index()
            self._indexed = True

        async def once(session: AsyncClientSession) -> bool:
            if (await self._ids.record(message.webhook_id, session)).upserted_id is None:
                return False
            _check_ran(await function(message, session), session)
            return True

        with _needing_transactions():
            async with self._database.client.start_session() as session:
                return await session.with_transaction(once, **TRANSACTION)


def _check_ran(result: object, session: ClientSession | AsyncClientSession) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise ConfigurationError(
            "the function returned a coroutine that nobody awaits: use AsyncInbox, and await it"
        )
    if not session.in_transaction:
        raise ConfigurationError(
            "the function ended the inbox's transaction: return to commit it, or raise to abort it"
        )


@contextmanager
def _needing_transactions() -> Iterator[None]:
    try:
        yield
    except OperationFailure as error:
        if error.code == 20 and "Transaction numbers" in str(error):
            raise ConfigurationError(
                "the inbox needs transactions: run MongoDB as a replica set (one member will do)"
            ) from error
        raise
