"""Carries the producer's trace to the receiver. Does nothing without OpenTelemetry."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply

if TYPE_CHECKING:
    from opentelemetry.propagators.textmap import TextMapPropagator
    from opentelemetry.trace import Tracer

_TRACE_HEADERS = ("traceparent", "tracestate")


def trace_headers() -> dict[str, str]:
    """The current span as `traceparent` and `tracestate`, or nothing if there is none."""
    headers: dict[str, str] = {}
    # A program that never imported OpenTelemetry has no span, and should not pay for the import.
    if "opentelemetry.trace" in sys.modules and (tools := _tools()):
        tools[0].inject(headers)
    return headers


def has_trace(headers: Mapping[str, str]) -> bool:
    return any(name.lower() == "traceparent" for name in headers)


def delivery_span(event: Event, endpoint_name: str) -> AbstractContextManager[Event]:
    """Wrap one attempt in a span of the producer's trace, and yield the event to send."""
    if event.headers and has_trace(event.headers) and (tools := _tools()):
        return _continue_trace(event, endpoint_name, *tools)
    return nullcontext(event)


def record_reply(event: Event, reply: Reply) -> None:
    """Inside `delivery_span`, note on the span how the attempt ended."""
    if not (event.headers and has_trace(event.headers) and _tools()):
        return
    from opentelemetry.trace import StatusCode, get_current_span

    span = get_current_span()
    span.set_attribute("outbox.outcome", reply.outcome.value)
    if reply.status_code is not None:
        span.set_attribute("http.response.status_code", reply.status_code)
    if reply.outcome is not Outcome.SUCCEEDED:
        span.set_status(StatusCode.ERROR, reply.summary)


@cache
def _tools() -> "tuple[TextMapPropagator, Tracer] | None":
    try:
        from opentelemetry.trace import get_tracer
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    except ImportError:
        return None
    # Not the global propagator: that would hand the application's baggage to outside receivers.
    return TraceContextTextMapPropagator(), get_tracer("outbox")


@contextmanager
def _continue_trace(
    event: Event, endpoint_name: str, propagator: "TextMapPropagator", tracer: "Tracer"
) -> Iterator[Event]:
    from opentelemetry.trace import SpanKind, get_current_span

    parent = propagator.extract({name.lower(): text for name, text in event.headers.items()})
    with tracer.start_as_current_span(
        f"deliver {endpoint_name}",
        context=parent,
        kind=SpanKind.CLIENT,
        attributes={
            "messaging.system": "outbox",
            "messaging.message.id": event.event_id,
            "messaging.destination.name": endpoint_name,
            "outbox.tenant": event.tenant,
            "outbox.routing_key": event.routing_key,
            "outbox.attempt": event.attempt,
        },
        # An exception's text may quote a URL or a payload.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        ours = span.get_span_context()
        if not ours.is_valid or ours == get_current_span(parent).get_span_context():  # no SDK
            yield event
            return
        headers = {
            name: text for name, text in event.headers.items() if name.lower() not in _TRACE_HEADERS
        }
        propagator.inject(headers)
        yield replace(event, headers=headers)
