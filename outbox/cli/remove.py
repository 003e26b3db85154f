"""`outbox erase-payload` and `discard`."""

from typing import Any

import click

from outbox.cli import flags, output
from outbox.cli.session import admin, confirm_erasure, without_none
from outbox.errors import NotFound
from outbox.ops.wording import counted


@click.command("erase-payload")
@flags.one_event
@flags.yes
@flags.one_tenant
def erase_payload(event_id: str | None, ref: str | None, yes: bool) -> None:
    """Erase an event's payload and the responses to it, for good.

    The event can then never be sent. Publishing its eventId again still changes nothing.
    """
    try:
        event = admin().events.get(event_id, ref=ref)
        name, result = event.event_id or event.ref, {"eventId": event.event_id, "ref": event.ref}
    except NotFound:
        if event_id is None:
            raise
        name, result = event_id, {"eventId": event_id, "ref": None}  # It may be a chain's id.
    confirm_erasure(f"the payload of {name}", yes)
    admin().events.erase_payload(event_id, ref=ref)
    output.result(result, f"Erased the payload of {name}.")


@click.command()
@flags.one_event
@click.option(
    "--status",
    type=click.Choice(["FAILED"], case_sensitive=False),
    help="Discard all FAILED events that match, in place of one event.",
)
@click.option("--key", "routing_key", help="Only events with this routing key, in full.")
@click.option("--endpoint", metavar="NAME", help="Only events that failed there and nowhere else.")
@flags.period
@flags.yes
@flags.one_tenant
def discard(
    event_id: str | None, ref: str | None, status: str | None, yes: bool, **filters: Any
) -> None:
    """Delete a FAILED event with its deliveries, or all that match --status.

    Its eventId can then be published again.
    """
    named = event_id is not None or ref is not None
    if named == (status is not None) or (named and without_none(**filters)):
        raise click.UsageError("Give either EVENT_ID, or --status FAILED with the filters.")
    if named:
        event = admin().events.get(event_id, ref=ref)
        admin().events.discard(ref=event.ref)
        output.result(event, f"Discarded {event.event_id or event.ref}.")
        return
    confirm_erasure("every FAILED event that matches", yes)
    done = admin().events.discard_failed(**filters)
    why = "block their ordering key, are being replayed, or also failed at another endpoint"
    left = f" Skipped {done.skipped:,}, which {why}." if done.skipped else ""
    output.result(done, f"Discarded {counted(done.discarded, 'event')}.{left}")
