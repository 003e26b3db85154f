import subprocess
import sys

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outbox import Event, tracing
from outbox.model.headers import MAX_HEADERS
from outbox.model.reply import Outcome, Reply
from outbox.tracing import delivery_span, record_reply

TRACEPARENT = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"


@pytest.fixture
def sdk(monkeypatch):
    """A tracer and its finished spans. The global provider can be set only once, so it is not."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    tracing._tools.cache_clear()
    yield provider.get_tracer("shop"), exporter.get_finished_spans
    tracing._tools.cache_clear()


def test_the_trace_runs_from_the_producer_to_the_receiver(outbox, stored, sdk):
    tracer, finished = sdk
    token = context.attach(baggage.set_baggage("user", "private"))
    with tracer.start_as_current_span("checkout"):
        outbox.publish("k", headers={"x-a": "b"})
    context.detach(token)
    [event] = stored()
    assert set(event.headers) == {"x-a", "traceparent"}

    with delivery_span(event, "billing") as to_send:
        record_reply(to_send, Reply(Outcome.FAILED, "HTTP 500", "its own text", status_code=500))

    producer, delivery = finished()
    assert delivery.parent.span_id == producer.context.span_id
    ids = f"00-{producer.context.trace_id:032x}-{delivery.context.span_id:016x}-"
    assert to_send.headers["traceparent"].startswith(ids)
    assert to_send.headers["x-a"] == "b"
    assert (delivery.name, delivery.status.description) == ("deliver billing", "HTTP 500")
    assert delivery.attributes["messaging.message.id"] == event.event_id


def test_the_callers_headers_win_over_the_trace(outbox, stored, sdk):
    given = [{"Traceparent": TRACEPARENT}, {f"h{n}": "" for n in range(MAX_HEADERS)}]
    with sdk[0].start_as_current_span("checkout"):
        for headers in given:
            outbox.publish("k", headers=headers)
    assert [event.headers for event in stored()] == given


def test_a_header_in_another_case_is_replaced(sdk):
    headers = {"TraceParent": TRACEPARENT, "TraceState": "a=b"}
    with delivery_span(Event(event_id="a", routing_key="k", headers=headers), "e") as to_send:
        assert set(to_send.headers) == {"traceparent", "tracestate"}
        assert to_send.headers["traceparent"][:36] == TRACEPARENT[:36]


def test_an_untraced_event_makes_no_span(sdk):
    event = Event(event_id="a", routing_key="k", headers={"x-a": "b"})
    with delivery_span(event, "e") as to_send:
        assert to_send is event
    assert sdk[1]() == ()


@pytest.mark.parametrize("setup", ["", "sys.modules['opentelemetry'] = None"])
def test_without_an_sdk_or_the_api_the_event_goes_unchanged(setup):
    program = f"""
import sys
{setup}
from outbox.model.event import Event
from outbox.model.reply import Outcome, Reply
from outbox.tracing import delivery_span, record_reply, trace_headers
event = Event(event_id="a", routing_key="k", headers={{"traceparent": "{TRACEPARENT}"}})
with delivery_span(event, "e") as to_send:
    record_reply(event, Reply(Outcome.FAILED))
print(to_send is event, trace_headers())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True {}\n"
