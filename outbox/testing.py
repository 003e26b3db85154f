"""For your tests: check what was published, and deliver it with no broker and no worker."""

import json
import queue
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from pymongo.database import Database

from outbox.delivery.engine import Engine
from outbox.dispatch.budget import Throttle
from outbox.dispatch.dispatch import DispatchState, dispatch
from outbox.dispatch.settle import settle
from outbox.dispatch.upkeep import CHORES, remove_finished
from outbox.endpoints.handler.declaring import declare_handlers
from outbox.errors import InvalidEvent, InvalidInput, OutboxError
from outbox.handlers import load_handlers
from outbox.model.delivery import Claim
from outbox.model.event import Event, parse_event
from outbox.model.job import Report
from outbox.model.payload import to_json
from outbox.routing import topic_matches
from outbox.settings import Settings, load_settings
from outbox.store import Store
from outbox.store.monitoring.workers import Capacity

__all__ = ["Drained", "assert_not_published", "assert_published", "drain", "published"]

MAX_ROUNDS = 10_000
_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Drained:
    """An entry for each attempt, in the order in which they ended."""

    succeeded: tuple[str, ...]  # eventIds
    failed: tuple[tuple[str, str], ...]  # eventId, and what went wrong


def published(
    db: Database[Any], pattern: str = "#", *, collection_prefix: str | None = None, **expected: Any
) -> list[Event]:
    """The committed events whose routing key matches the topic `pattern`, oldest first.

    `expected` narrows them by any field of `Event`, or by `payload`, which is compared as JSON.
    """
    known = {field.name for field in fields(Event)} | {"payload"}
    if unknown := expected.keys() - known:
        raise InvalidInput(f"an event has no {sorted(unknown)}: use any of {sorted(known)}")
    return [
        event
        for event in _all_events(db, collection_prefix)
        if topic_matches(pattern, event.routing_key)
        and all(_has(event, name, value) for name, value in expected.items())
    ]


def assert_published(
    db: Database[Any],
    pattern: str,
    *,
    count: int = 1,
    collection_prefix: str | None = None,
    **expected: Any,
) -> list[Event]:
    """Assert that exactly `count` events match, as for `published`, and return them."""
    __tracebackhide__ = True
    found = published(db, pattern, collection_prefix=collection_prefix, **expected)
    if len(found) != count:
        events = _all_events(db, collection_prefix)
        lines = [f"\n  {e.routing_key} {e.event_id} {e.body[:200]!r}" for e in events[-_SHOWN:]]
        raise AssertionError(
            f"expected {count} of {pattern!r}{f' with {expected}' if expected else ''}, but found "
            f"{len(found)}. The outbox holds {len(events)}:{''.join(lines)}"
        )
    return found


def assert_not_published(db: Database[Any], pattern: str = "#", **expected: Any) -> None:
    __tracebackhide__ = True
    assert_published(db, pattern, count=0, **expected)


def drain(db: Database[Any], **settings: Any) -> Drained:
    """Route and deliver all that is due, with the workers' own code, and return when nothing is.

    Every handler declared in this process takes part. Keywords override settings by their
    lower-case name, such as `max_attempts=1`. Rate limits do not apply.
    """
    options = _settings_for(db, settings)
    store = Store(db, options)
    store.prepare()
    handlers = load_handlers(options.handlers, options.handler_path)
    declare_handlers(store, handlers.values())
    state = DispatchState(Capacity(options.worker_slots, frozenset(), frozenset(handlers)))
    worker = _Worker(store, options, handlers)
    try:
        for _ in range(MAX_ROUNDS):
            if not _round(store, options, state, worker):
                return worker.drained()
    finally:
        worker.engine.stop(options.shutdown_timeout)
    raise OutboxError(f"still busy after {MAX_ROUNDS:,} rounds: does a handler publish in a loop?")


def _round(store: Store, settings: Settings, state: DispatchState, worker: "_Worker") -> bool:
    """Returns whether it did anything."""
    clock = store.clock
    more = [chore(store, settings, clock.now()) for chore in CHORES if chore is not remove_finished]
    state.throttle = Throttle()
    result = dispatch(store, worker, clock, settings, state)
    worker.wait()
    settled = settle(store, clock.now(), settings.batch_size)
    return bool(result.events or result.claimed or result.more or settled.deliveries or any(more))


class _Worker:
    """Stands in for the broker: claims go straight to an engine."""

    def __init__(self, store: Store, settings: Settings, handlers: Mapping[str, Any]) -> None:
        self._incoming: queue.SimpleQueue[Sequence[Report]] = queue.SimpleQueue()
        self._reports: list[Report] = []
        self._submitted = 0
        self.engine = Engine(store, settings, "drain", handlers, self._incoming.put)

    def publish(self, claims: Sequence[Claim]) -> dict[str, Exception]:
        self._submitted += len(claims)
        for claim in claims:
            self.engine.submit(claim)
        return {}

    def wait(self) -> None:
        while len(self._reports) < self._submitted:
            self._reports += self._incoming.get()

    def drained(self) -> Drained:
        return Drained(
            tuple(r.claim.event_id for r in self._reports if r.succeeded),
            tuple((r.claim.event_id, r.summary) for r in self._reports if r.succeeded is False),
        )


def _settings_for(db: Database[Any], overrides: dict[str, Any]) -> Settings:
    settings = load_settings(**overrides)
    if "mongo_url" in settings.given and settings.database_name == db.name:
        return settings
    # Transactional handlers open a client of their own, which must reach this very database.
    db.command("ping")
    host, port = db.client.address or ("", 0)
    url = f"mongodb://{f'[{host}]' if ':' in host else host}:{port}/{db.name}?directConnection=true"
    return load_settings(**overrides | {"mongo_url": url})


def _all_events(db: Database[Any], prefix: str | None) -> list[Event]:
    settings = load_settings(**({"collection_prefix": prefix} if prefix else {}))
    events = []
    for document in Store(db, settings).event_queries.in_order():
        try:
            events.append(parse_event(document, max_payload=settings.max_payload))
        except InvalidEvent as error:
            raise AssertionError(f"the event {document['_id']!r} is malformed: {error}") from None
    return events


def _has(event: Event, name: str, value: Any) -> bool:
    if name != "payload":
        return bool(getattr(event, name) == value)
    if isinstance(value, str | bytes) or value is None:
        return event.body == (value.encode() if isinstance(value, str) else value or b"")
    try:
        return bool(json.loads(event.body) == json.loads(to_json(value, "payload")))
    except json.JSONDecodeError:
        return False
