"""`outbox events` and `show`."""

from typing import TYPE_CHECKING, Any

import click

from outbox.cli import flags, output, task
from outbox.cli.session import PAGE, admin, all_items, first_items
from outbox.errors import Conflict
from outbox.model.names import DEFAULT_EXCHANGE, DEFAULT_TENANT, Status

if TYPE_CHECKING:
    from outbox.manage.views import AttemptInfo, DeliveryInfo, EventDetail

_PAYLOAD_SHOWN = 4000
_ATTEMPTS_SHOWN = 20
_WAITS = {
    "held": "held: its endpoint is paused, disabled or backing off",
    "behind_key": "waits for an earlier event with its ordering key",
    "retry": "waits for its retry, at ",
    "not_before": "waits for its notBefore, at ",
    "ready": "due, and waits for a worker or for room under its endpoint's limits",
}
_EXPLAINED = {
    Status.PENDING: "Not routed yet. If it stays so, run `outbox doctor`.",
    Status.CLAIMED: "It is being routed.",
    Status.UNROUTED: "No binding matched. Add one, then run `outbox replay`.",
}

filters = flags.together(
    click.option(
        "--status",
        type=click.Choice([status.value for status in Status], case_sensitive=False),
        help="Only events in this status.",
    ),
    click.option("--key", "routing_key", help="Only this routing key. It is not a pattern."),
    click.option("--ordering-key", help="Only this ordering key."),
)


@click.command()
@filters
@flags.period
@flags.paging
@flags.any_tenant
def events(**wanted: Any) -> None:
    """List events, newest first."""
    output.listing(
        first_items(admin().events.list, **wanted),
        lambda event: {
            "Tenant": event.tenant,
            "Time": event.received_at or event.created_at,
            "Event": event.event_id or f"--ref {event.ref}",
            "Routing key": event.routing_key,
            "Status": output.state(event.status),
            "Error": output.shortened(event.last_error),
        },
        empty="No event matches.",
    )


@click.command()
@flags.one_event
@click.option("--payload", "only_payload", is_flag=True, help="Write the body alone, unchanged.")
@flags.any_tenant
def show(event_id: str | None, ref: str | None, only_payload: bool) -> None:
    """Show where an event is: its deliveries, their attempts and its payload."""
    if not only_payload and task.run_if_task(task.show, event_id):
        return
    event = admin().events.get(event_id, ref=ref)
    if only_payload:
        if event.erased_at:
            raise Conflict("the payload of this event was erased")
        output.body(event.payload, event.payload_base64)
        return
    limit = PAGE if output.wants_json() else _ATTEMPTS_SHOWN
    deliveries = [
        (one, admin().deliveries.attempts(one.id, limit=limit).items[::-1])
        for one in all_items(admin().deliveries.list, event_ref=event.ref)
    ]
    tried = [one.as_json() | {"history": attempts} for one, attempts in deliveries]
    if output.printed_as_json(event.as_json() | {"deliveries": tried}):
        return
    _show_event(event)
    for delivery, attempts in deliveries:
        _show_delivery(delivery, attempts)
    if not event.erased_at:
        _show_payload(event)


def _show_event(event: "EventDetail") -> None:
    output.facts(
        {
            "Event": event.event_id,
            "Status": output.state(event.status),
            "Error": event.last_error,
            "Tenant": None if event.tenant == DEFAULT_TENANT else event.tenant,
            "Exchange": None if event.exchange == DEFAULT_EXCHANGE else event.exchange,
            "Routing key": event.routing_key,
            "Ordering key": event.ordering_key,
            "Headers": "; ".join(map(": ".join, event.headers.items())) or None,
            "Created": event.created_at,
            "Received": event.received_at,
            "Not before": event.not_before,
            "Expires": event.expires_at,
            "Finished": event.finished_at,
            "Published by": "a tenant's token" if event.by_tenant else None,
            "Filtered out by": ", ".join(event.filtered_by) or None,
            "Payload erased": event.erased_at,
        }
    )
    if event.status in _EXPLAINED and not event.filtered_by:
        output.warn(_EXPLAINED[event.status])


def _show_delivery(delivery: "DeliveryInfo", attempts: "tuple[AttemptInfo, ...]") -> None:
    why: list[object] = []
    if delivery.waiting:
        timed = delivery.waiting in ("retry", "not_before")
        why = [", ", _WAITS[delivery.waiting], delivery.due_at if timed else None]
    elif delivery.status is Status.FAILED:
        why = [f" ({delivery.reason}): {delivery.last_error}"]
    name = delivery.endpoint or "a deleted endpoint"
    output.heading(f"To {name}: ", output.state(delivery.status), *why)
    if delivery.blocks_key:
        output.warn("Later events with its ordering key wait until you replay or cancel it.")
    output.table(
        {
            ">#": attempt.number,
            "Started": attempt.started_at,
            "Outcome": output.state(attempt.outcome),
            ">Code": attempt.status_code,
            ">ms": attempt.duration_ms,
            "Answer": _answer(attempt),
        }
        for attempt in attempts
    )


def _answer(attempt: "AttemptInfo") -> str:
    error, response = attempt.error or "", (attempt.response or "").strip()
    return error if response in error else f"{error} {response}".strip()


def _show_payload(event: "EventDetail") -> None:
    output.heading("Payload", f" ({event.content_type or 'no type'}, {event.size:,} bytes)")
    if event.payload:
        output.block(event.payload[:_PAYLOAD_SHOWN])
    if event.payload is None or len(event.payload) > _PAYLOAD_SHOWN:
        output.say(output.Styled("Add --payload for the whole of it.", "dim"))
