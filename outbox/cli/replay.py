"""`outbox replay` and `cancel`."""

import sys
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from outbox.cli import flags, output, task
from outbox.cli.failures import FAILED
from outbox.cli.session import admin, all_items
from outbox.errors import Conflict, NotFound
from outbox.model.delivery import Reason
from outbox.model.names import Status
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.manage.views import DeliveryInfo, Replayed

_endpoint = click.option("--endpoint", metavar="NAME", help="Only deliveries to this endpoint.")


@click.command()
@flags.one_event
@_endpoint
@click.option(
    "--status",
    type=click.Choice(["FAILED", "DONE", "PENDING", "UNROUTED"], case_sensitive=False),
    help="Replay all deliveries in this status, or all UNROUTED events, in place of one event.",
)
@flags.period
@click.option("--key", "routing_key", help="With --status UNROUTED: the routing key, in full.")
@click.option("--force", is_flag=True, help="Also repeat what a transactional handler has done.")
@click.option("--include-cancelled", is_flag=True, help="Also send deliveries that were cancelled.")
@flags.one_tenant
def replay(
    event_id: str | None,
    ref: str | None,
    status: str | None,
    routing_key: str | None,
    since: datetime | None,
    until: datetime | None,
    **options: Any,
) -> None:
    """Send an event again, or all that match --status.

    A failed delivery gets fresh attempts, one that waits for a retry is sent now, and an UNROUTED
    event goes through today's bindings. The webhook-id stays the same.
    """
    named = event_id is not None or ref is not None
    if named == (status is not None) or (named and (since or until)):
        raise click.UsageError("Give either EVENT_ID, or --status with --since and --until.")
    if (options["endpoint"] if status == Status.UNROUTED else routing_key) is not None:
        raise click.UsageError("--key goes with --status UNROUTED, and --endpoint with the rest.")
    if task.run_if_task(task.retry, event_id):
        return
    with output.progress("Replaying") as show:
        bulk: dict[str, Any] = {
            "since": since,
            "until": until,
            "progress": lambda so_far: show(so_far.replayed),
        }
        if status is None:
            done, noun = _replay_one(event_id, ref, **options)
        elif status == Status.UNROUTED:
            done, noun = admin().events.replay_unrouted(routing_key=routing_key, **bulk), "event"
        else:
            done = admin().deliveries.replay_matching(status=status, **options, **bulk)
            noun = "delivery"
    why = "need --force or --include-cancelled, or whose endpoint or payload is gone"
    left = f" Skipped {done.skipped:,}, which {why}."
    message = f"Replayed {counted(done.replayed, noun)}.{left if done.skipped else ''}"
    output.result(done, message)


def _replay_one(
    event_id: str | None,
    ref: str | None,
    endpoint: str | None,
    force: bool,
    include_cancelled: bool,
) -> tuple["Replayed", str]:
    from outbox.manage.views import Replayed

    event = admin().events.get(event_id, ref=ref)
    chosen = _deliveries(event.ref, endpoint)
    if not include_cancelled:
        chosen = [one for one in chosen if one.reason != Reason.CANCELLED]
        if endpoint is not None and not chosen:
            raise Conflict("the delivery was cancelled: add --include-cancelled to send it")
    if endpoint is None:
        has_failed = any(one.status is Status.FAILED for one in chosen)
        chosen = [one for one in chosen if one.waiting == "retry"]
        if has_failed or not chosen:
            noun = "event" if event.status is Status.UNROUTED else "delivery"
            done = admin().events.replay(
                ref=event.ref, force=force, include_cancelled=include_cancelled
            )
            return done, noun
    for delivery in chosen:
        admin().deliveries.replay(delivery.id, force=force)
    return Replayed(len(chosen)), "delivery"


@click.command()
@flags.one_event
@_endpoint
@flags.one_tenant
def cancel(event_id: str | None, ref: str | None, endpoint: str | None) -> None:
    """End an event's waiting deliveries as FAILED.

    It also lets a failed delivery stop blocking its ordering key. Exits with 1 if a delivery is
    being sent, and so could not be cancelled.
    """
    if task.run_if_task(task.cancel, event_id):
        return
    cancelled = missed = 0
    event = admin().events.get(event_id, ref=ref)
    for delivery in _deliveries(event.ref, endpoint):
        if delivery.status in (Status.PENDING, Status.CLAIMED) or delivery.blocks_key:
            try:
                admin().deliveries.cancel(delivery.id)
                cancelled += 1
            except Conflict:
                missed += 1
    if not cancelled and not missed:
        raise Conflict(f"the event is {event.status}, and has no waiting delivery to cancel")
    late = f" Too late for {missed:,}: being sent, or just finished." if missed else ""
    message = f"Cancelled {counted(cancelled, 'delivery')}.{late}"
    output.result({"cancelled": cancelled, "missed": missed}, message)
    sys.exit(FAILED if missed else 0)


def _deliveries(ref: str, endpoint: str | None) -> list["DeliveryInfo"]:
    found = list(all_items(admin().deliveries.list, event_ref=ref, endpoint=endpoint))
    if endpoint is not None and not found:
        raise NotFound(f"the event has no delivery to {endpoint!r}: see `outbox show`")
    return found
