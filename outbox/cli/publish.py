"""`outbox publish`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from outbox.cli import files, output
from outbox.cli.common import (
    Moment,
    given,
    header_option,
    managing,
    managing_with_store,
    one_tenant,
)
from outbox.errors import InvalidInput, NotFound
from outbox.model.names import SYSTEM_EXCHANGE, Status
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.manage import Admin
    from outbox.publishing import NewEvent

_JSON_TYPES = ("/json", "+json")


@click.command()
@click.argument("routing_key", required=False)
@click.argument("payload", required=False)
@click.option("--file", "path", metavar="FILE", help="Events as JSON or JSON Lines. - is stdin.")
@click.option("--id", "event_id", help="The eventId. Publishing it twice delivers once.")
@click.option("--ordering-key", help="Events that share it arrive in order.")
@click.option("--exchange", help="The exchange that routes it.  [default: events]")
@header_option
@click.option("--content-type", help="The payload's type.  [default: application/json]")
@click.option("--not-before", type=Moment(1), help="Hold it until this time: 10m, or ISO 8601.")
@click.option("--expires-at", type=Moment(1), help="Give up at this time: 12h, or ISO 8601.")
@one_tenant
def publish(
    routing_key: str | None,
    payload: str | None,
    path: str | None,
    tenant: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Publish one event, or a file of them.

    PAYLOAD is JSON text, or @FILE. For any other text or bytes, give --content-type.
    """
    options = given(**options)
    if path is not None and routing_key is None and not options:
        _publish_file(path, tenant, as_json)
        return
    if path is not None or routing_key is None:
        raise click.UsageError("Give either ROUTING_KEY with its options, or --file alone.")
    in_header = {name.lower(): value for name, value in options.get("headers", {}).items()}
    content_type = options.get("content_type") or in_header.get("content-type", "/json")
    body = _body(payload, content_type.partition(";")[0].strip().lower().endswith(_JSON_TYPES))
    with managing(tenant) as admin:
        published = admin.events.publish(routing_key, body, **options)
        if published.duplicate and _is_malformed(admin, published.event_id):
            output.note(
                "The stored event failed as malformed, and was never sent. To replace it, run "
                "`outbox discard EVENT_ID`, then publish again."
            )
    done = "Stored already, and unchanged:" if published.duplicate else "Published"
    output.result(published, f"{done} {published.event_id}", as_json)


def _is_malformed(admin: "Admin", event_id: str) -> bool:
    return any(
        not event.erased_at and not admin.deliveries.list(event_ref=event.ref, limit=1).items
        for event in admin.events.list(event_id=event_id, limit=1)
        if event.status is Status.FAILED
    )


def _body(payload: str | None, is_json: bool) -> str | bytes | None:
    from outbox.cli.event_file import check_json

    if payload is None:
        return None
    if not is_json:
        path = payload[1:] if payload.startswith("@") else None
        return files.read_bytes(path) if path else payload
    text, source = files.text_or_file(payload, "the payload")
    try:
        check_json(text, source)
    except InvalidInput as error:
        error.add_note("To send something other than JSON, give --content-type")
        raise
    return text


def _publish_file(path: str, tenant: str, as_json: bool) -> None:
    text, source = files.read_text(path), files.source_name(path)
    stored = duplicates = 0
    with managing_with_store(tenant) as (admin, _, settings):
        batches = list(_checked_batches(admin, text, source, settings.max_payload))
        if not batches:
            raise InvalidInput(f"{source} holds no event")
        with output.progress("Publishing", sum(len(batch) for _, batch in batches)) as advance:
            for line, batch in batches:
                try:
                    receipts = admin.events.publish_many(batch)
                except BaseException as error:
                    error.add_note(
                        f"The first {stored:,} events are stored, and some of the next "
                        f"{len(batch):,}, from line {line}, may be. Publishing the file again "
                        "repeats only those without an eventId"
                    )
                    raise
                stored += len(receipts)
                duplicates += sum(receipt.duplicate for receipt in receipts)
                advance(len(receipts))
    again = f" Stored already, and unchanged: {duplicates:,}." if duplicates else ""
    output.result(
        {"published": stored - duplicates, "duplicates": duplicates},
        f"Published {counted(stored - duplicates, 'event')}.{again}",
        as_json,
    )


def _checked_batches(
    admin: "Admin", text: str, source: str, max_payload: int
) -> Iterator[tuple[int, list["NewEvent"]]]:
    """Yield each batch with its first line. Whatever publishing would refuse is refused here."""
    from outbox.cli.event_file import read_events
    from outbox.model.fields import read_tenant
    from outbox.publishing.documents import MAX_BATCH, MAX_BATCH_BYTES, draft

    exchanges: set[str] = set()
    batch: list[NewEvent] = []
    first_line = size = 0
    with output.progress("Checking") as advance:
        for line, event in read_events(text, source):
            try:
                weight = draft(event, admin.tenant, max_payload).size
                if read_tenant(event.tenant, admin.tenant) != admin.tenant:
                    raise InvalidInput(f"this is for {event.tenant!r}: give that as --tenant")
                if event.exchange == SYSTEM_EXCHANGE:
                    raise InvalidInput(f"only the outbox publishes on {SYSTEM_EXCHANGE!r}")
                if event.exchange not in exchanges:
                    exchanges.add(admin.exchanges.get(event.exchange).name)
            except (InvalidInput, NotFound) as error:
                raise InvalidInput(f"{source}, line {line}: {error}") from None
            if len(batch) == MAX_BATCH or size + weight > MAX_BATCH_BYTES:
                yield first_line, batch
                advance(len(batch))
                batch, size = [], 0
            first_line = first_line if batch else line
            batch.append(replace(event, tenant=None))
            size += weight
    if batch:
        yield first_line, batch
