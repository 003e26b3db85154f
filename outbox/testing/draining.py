"""Delivering what is due, in the test's own process."""

import asyncio
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from outbox.dispatch.local import deliver_due
from outbox.endpoints.handler import celery_app
from outbox.endpoints.handler.declaring import Declarations
from outbox.handlers import load_handlers
from outbox.store.for_testing import latest_unrouted, make_retries_due
from outbox.testing.database import AnyDatabase, opened, stored_events
from outbox.testing.events import assert_schemas_hold

MAX_UNROUTED = 10_000


@dataclass(frozen=True, slots=True)
class Drained:
    """`succeeded` and `failed` have an entry for each attempt, in the order in which they ended."""

    succeeded: tuple[str, ...]  # eventIds
    failed: tuple[tuple[str, str], ...]  # eventId, and what went wrong
    unrouted: tuple[str, ...] = field(default=(), compare=False)  # eventIds that matched nothing


def drain(db: AnyDatabase, *, retry_now: bool = False, **settings: Any) -> Drained:
    """Route and deliver all that is due, with the workers' own code, and return when nothing is.

    Every handler declared in this process takes part. With `retry_now`, the retries that are
    pending run at once. Other keywords override settings by their lower-case name, such as
    `max_attempts=1`. Rate limits do not apply.
    """
    _share_celery_app()
    return _drain(db, retry_now, settings, None)


async def drain_async(db: AnyDatabase, *, retry_now: bool = False, **settings: Any) -> Drained:
    """Like `drain`, but async handlers run on the test's event loop, and can use its clients."""
    _share_celery_app()
    return await asyncio.to_thread(_drain, db, retry_now, settings, asyncio.get_running_loop())


def _drain(db: AnyDatabase, retry_now: bool, overrides: dict[str, Any], loop: Any) -> Drained:
    with opened(db, **overrides) as (store, settings):
        store.prepare()
        declared = load_handlers(settings.handlers, settings.handler_path)
        if settings.handlers and loop is None:  # A handler's module may have made the app.
            _share_celery_app()
        handlers = {key: replace(handler, loop=loop) for key, handler in declared.items()}
        Declarations(store, handlers.values()).declare()
        if retry_now:
            make_retries_due(store.collections, store.clock.now())
        earlier = set(latest_unrouted(store.collections, MAX_UNROUTED))
        reports = deliver_due(store, settings, handlers)
        assert_schemas_hold(store, settings, stored_events(store, settings, strict=False))
        unrouted = [e for e in latest_unrouted(store.collections, MAX_UNROUTED) if e not in earlier]
    return Drained(
        tuple(r.claim.event_id for r in reports if r.succeeded),
        tuple((r.claim.event_id, r.summary) for r in reports if r.succeeded is False),
        tuple(event_id for _, event_id in unrouted),
    )


def _share_celery_app() -> None:
    """Handlers run on other threads, where the test's current Celery app is not current."""
    if celery := sys.modules.get("celery"):
        (celery_app.installed or celery.current_app).set_default()
