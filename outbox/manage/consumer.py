"""The consumer of a pull endpoint: `admin.endpoints.consumer(name)`."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from pymongo.errors import PyMongoError

from outbox.delivery import pull
from outbox.dispatch.settle import settle
from outbox.endpoints import checks
from outbox.endpoints.kinds import open_target
from outbox.endpoints.pull.spec import accepts, endpoint_id_in
from outbox.errors import Conflict, InvalidInput, Unauthorized
from outbox.manage.scope import Connection
from outbox.manage.views import Answered
from outbox.model.durations import Duration, to_seconds
from outbox.model.endpoint import Endpoint, Kind
from outbox.model.message import ReceivedMessage
from outbox.model.numbers import whole_number
from outbox.model.reply import MAX_ERROR, Outcome, Reply

DEFAULT_MESSAGES, MAX_MESSAGES = 10, 1000
MAX_WAIT = 60
DEFAULT_VISIBILITY, MIN_VISIBILITY, MAX_VISIBILITY = 30, 0.1, 12 * 3600
POLL_SECONDS = 0.1


class Consumer:
    """Threads may share it. `read_endpoint` checks the caller's rights anew for each call."""

    def __init__(self, connection: Connection, read_endpoint: Callable[[], Endpoint]) -> None:
        self._connection = connection
        self._read_endpoint = read_endpoint
        endpoint = self._endpoint()
        self.endpoint_id, self.tenant = endpoint.id, endpoint.tenant

    def receive(
        self,
        *,
        max: int = DEFAULT_MESSAGES,
        wait: Duration = 0,
        visibility: Duration | None = None,
    ) -> list[ReceivedMessage]:
        """Take up to `max` messages, waiting up to `wait` for the first.

        One without an answer after `visibility` has failed an attempt, and is handed out again.
        That is by default the endpoint's timeout, or else 30 seconds.
        """
        whole_number("max", max, 1, MAX_MESSAGES)
        deadline = time.monotonic() + check_wait(wait)
        if visibility is not None:
            visibility = _within("visibility", visibility, MIN_VISIBILITY, MAX_VISIBILITY)
        store, settings = self._connection.store, self._connection.settings
        while True:
            endpoint = self._endpoint()
            seconds = visibility or endpoint.timeout or DEFAULT_VISIBILITY
            messages = pull.receive(store, settings, endpoint, max, seconds)
            if messages or time.monotonic() >= deadline:
                self._flush_counts()
                return messages
            time.sleep(POLL_SECONDS)

    def ack(self, receipts: Iterable[str]) -> Answered:
        """End these deliveries as done."""
        return self._answer(receipts, Reply(Outcome.SUCCEEDED, "acknowledged"))

    def nack(
        self, receipts: Iterable[str], *, after: Duration | None = None, error: str = ""
    ) -> Answered:
        """Count a failed attempt for each. It returns `after` this, or by the retry schedule."""
        wait = None if after is None else _within("after", after, 0, checks.MAX_RETRY_WAIT)
        error = checks.text("the error", MAX_ERROR, lines=True)(error)
        reply = Reply(Outcome.DECLINED, "the consumer returned it", error, retry_after=wait)
        return self._answer(receipts, reply)

    def _answer(self, given: Iterable[str], reply: Reply) -> Answered:
        receipts = [given] if isinstance(given, str) else list(given)
        if len(receipts) > MAX_MESSAGES:
            raise InvalidInput(f"give at most {MAX_MESSAGES:,} receipts at once")
        for receipt in receipts:
            if not isinstance(receipt, str) or not pull.RECEIPT.fullmatch(receipt):
                raise InvalidInput(f"{receipt!r:.100} is no receipt: give a message's `receipt`")
        store, settings = self._connection.store, self._connection.settings
        held = pull.answer(store, settings, self._endpoint(), receipts, reply)
        if held:  # The next event of each ordering key need not wait for the poller.
            settle(store, store.clock.now(), len(held), list(held.values()))
        self._flush_counts()
        return Answered(len(held), tuple(one for one in receipts if one not in held))

    def _endpoint(self) -> Endpoint:
        endpoint = self._read_endpoint()
        if endpoint.kind is not Kind.PULL:
            raise Conflict(f"the endpoint is of kind {endpoint.kind}: name a pull endpoint")
        return endpoint

    def _flush_counts(self) -> None:
        store = self._connection.store
        with suppress(PyMongoError):  # The next call tries again.
            store.stats.flush(store.clock.estimate())


def endpoint_of_secret(connection: Connection, name: str, secret: str) -> Endpoint:
    connection.prepare()
    store, endpoint_id = connection.store, endpoint_id_in(secret)
    endpoint = store.endpoints.get(endpoint_id) if endpoint_id else None
    if (
        endpoint is None
        or endpoint.kind is not Kind.PULL
        or name not in (endpoint.name, endpoint.portal_name)
        or not accepts(open_target(endpoint, connection.box), secret, store.clock.now())
    ):
        raise Unauthorized("the secret is not this pull endpoint's, or it was rotated: ask for it")
    return endpoint


def check_wait(wait: Duration) -> float:
    return _within("wait", wait, 0, MAX_WAIT)


def _within(name: str, duration: Duration, least: float, most: float) -> float:
    if not least <= (seconds := to_seconds(duration)) <= most:
        raise InvalidInput(f"{name} must be from {least:g} to {most:,} seconds, not {seconds:g}")
    return seconds
