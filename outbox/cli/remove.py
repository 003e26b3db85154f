"""`outbox erase-payload` and `discard`."""

import click

from outbox.cli import output
from outbox.cli.common import confirm_erasure, managing, one_event, one_tenant, yes_option


@click.command("erase-payload")
@one_event
@yes_option
@one_tenant
def erase_payload(
    event_id: str | None, ref: str | None, yes: bool, tenant: str, as_json: bool
) -> None:
    """Erase an event's payload and the responses to it, for good.

    The event can then never be sent. Publishing its eventId again still changes nothing.
    """
    with managing(tenant) as admin:
        event = admin.events.get(event_id, ref=ref)
        name = event.event_id or event.ref
        confirm_erasure(f"the payload of {name}", yes)
        admin.events.erase_payload(event_id, ref=ref)
    result = {"eventId": event.event_id, "ref": event.ref}
    output.result(result, f"Erased the payload of {name}.", as_json)


@click.command()
@one_event
@one_tenant
def discard(event_id: str | None, ref: str | None, tenant: str, as_json: bool) -> None:
    """Delete a malformed event, so that a mended one can be published under its eventId."""
    with managing(tenant) as admin:
        event = admin.events.get(event_id, ref=ref)
        admin.events.discard(ref=event.ref)
    message = f"Discarded {event.event_id or event.ref}. You can now publish the mended event."
    output.result(event, message, as_json)
