"""Shows what a transform and a filter make of one event. Nothing is sent or stored."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from outbox.endpoints.filters import passed_over
from outbox.endpoints.options import blaming
from outbox.errors import Conflict, InvalidInput
from outbox.manage.scope import Scope
from outbox.manage.views import Preview
from outbox.model.endpoint import Endpoint
from outbox.model.event import Event, parse_event
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.model.payload import to_json
from outbox.store.collections import Document

SAMPLE_KEY = "sample.event"

_WAIT_SECONDS = 2.0

_previewing: set[str] = set()  # tenants, each of which gets one process at a time
_turns = threading.Condition()


def stored_event(scope: Scope, document: Document) -> Event:
    if "payloadErasedAt" in document:
        raise Conflict("this event's payload was erased: choose another event")
    return parse_event(document, max_payload=scope.connection.settings.max_payload)


def sample_event(scope: Scope, payload: object, routing_key: str) -> Event:
    """Text and bytes are the body as it is, and any other value is written as JSON."""
    if isinstance(payload, str):
        payload = payload.encode(errors="backslashreplace")
    body = payload if isinstance(payload, bytes) else to_json(payload, "the payload")
    if len(body) > (limit := scope.connection.settings.max_payload):
        raise InvalidInput(f"the payload has {len(body):,} bytes, over the limit of {limit:,}")
    tenant = DEFAULT_TENANT if scope.tenant == EVERY_TENANT else scope.tenant
    return Event(
        event_id="sample", routing_key=routing_key, body=body, tenant=tenant, created_at=scope.now()
    )


def preview(endpoint: Endpoint, event: Event) -> Preview:
    with _turn_of(endpoint.tenant):
        matches = not passed_over(event.body, [endpoint])
    event = transformed(endpoint, event)
    return Preview(matches, event.content_type, event.body.decode(errors="replace"))


def transformed(endpoint: Endpoint, event: Event) -> Event:
    if not (template := endpoint.transform):
        return event
    # On a thread of its own, since the caller's may be running an event loop.
    with _turn_of(endpoint.tenant), ThreadPoolExecutor(1) as thread, blaming("transform"):
        return thread.submit(asyncio.run, _render(template, event)).result()


@contextmanager
def _turn_of(tenant: str) -> Iterator[None]:
    with _turns:
        if not _turns.wait_for(lambda: tenant not in _previewing, _WAIT_SECONDS):
            raise Conflict("another preview of this tenant is under way: try again in a moment")
        _previewing.add(tenant)
    try:
        yield
    finally:
        with _turns:
            _previewing.remove(tenant)
            _turns.notify_all()


async def _render(template: str, event: Event) -> Event:
    from outbox.endpoints.transforms.renderers import Renderers, TransformFailed

    renderers = Renderers()
    try:
        return await renderers.apply(event.tenant, template, event)
    except TransformFailed as error:
        raise InvalidInput(f"the transform failed: {error}") from None
    finally:
        await renderers.close()
