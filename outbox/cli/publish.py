"""`outbox publish`."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from outbox.cli import files, flags, output
from outbox.cli.session import admin, without_none
from outbox.errors import Forbidden, InvalidInput, NotFound
from outbox.model.names import Status
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.publishing import NewEvent

_JSON_TYPES = ("/json", "+json")


@click.command()
@click.argument("routing_key", required=False)
@click.argument("payload", required=False)
@click.option("--file", "path", metavar="FILE", help="Events as JSON or JSON Lines. - is stdin.")
@click.option("--id", "event_id", help="The eventId. Publishing it twice delivers once.")
@click.option("--ordering-key", help="Events that share it arrive in order.")
@click.option("--exchange", help="The exchange that routes it.  [default: events]")
@flags.headers
@click.option("--content-type", help="The payload's type.  [default: application/json]")
@click.option(
    "--not-before", type=flags.Moment(1), help="Hold it until this time: 10m, or ISO 8601."
)
@click.option("--expires-at", type=flags.Moment(1), help="Give up at this time: 12h, or ISO 8601.")
@flags.one_tenant
def publish(routing_key: str | None, payload: str | None, path: str | None, **options: Any) -> None:
    """Publish one event, or a file of them.

    PAYLOAD is JSON text, or @FILE. For any other text or bytes, give --content-type.
    """
    options = without_none(**options)
    if path is not None and routing_key is None and not options:
        _publish_file(path)
        return
    if path is not None or routing_key is None:
        raise click.UsageError("Give either ROUTING_KEY with its options, or --file alone.")
    in_header = {name.lower(): value for name, value in options.get("headers", {}).items()}
    content_type = options.get("content_type") or in_header.get("content-type", "/json")
    body = _body(payload, content_type.partition(";")[0].strip().lower().endswith(_JSON_TYPES))
    published = admin().events.publish(routing_key, body, **options)
    if published.duplicate and _is_malformed(published.event_id):
        output.note(
            "The stored event failed as malformed, and was never sent. To replace it, run "
            "`outbox discard EVENT_ID`, then publish again."
        )
    done = "Stored already, and unchanged:" if published.duplicate else "Published"
    output.result(published, f"{done} {published.event_id}")


def _is_malformed(event_id: str) -> bool:
    return any(
        not event.erased_at and not admin().deliveries.list(event_ref=event.ref, limit=1).items
        for event in admin().events.list(event_id=event_id, limit=1)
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


def _publish_file(path: str) -> None:
    text, source = files.read_text(path), files.source_name(path)
    stored = duplicates = 0
    if not (batches := list(_checked_batches(text, source))):
        raise InvalidInput(f"{source} holds no event")
    with output.progress("Publishing", sum(len(batch) for _, batch in batches)) as show:
        for line, batch in batches:
            try:
                receipts = admin().events.publish_many(batch)
            except BaseException as error:
                error.add_note(
                    f"The first {stored:,} events are stored, and some of the next "
                    f"{len(batch):,}, from line {line}, may be. Publishing the file again "
                    "repeats only those without an eventId"
                )
                raise
            duplicates += sum(receipt.duplicate for receipt in receipts)
            show(stored := stored + len(receipts))
    again = f" Stored already, and unchanged: {duplicates:,}." if duplicates else ""
    output.result(
        {"published": stored - duplicates, "duplicates": duplicates},
        f"Published {counted(stored - duplicates, 'event')}.{again}",
    )


def _checked_batches(text: str, source: str) -> Iterator[tuple[int, list["NewEvent"]]]:
    """Yield each batch with its first line. Whatever publishing would refuse is refused here."""
    from outbox.cli.event_file import read_events
    from outbox.publishing import MAX_BATCH, MAX_BATCH_BYTES

    events, find_exchange = admin().events, cache(admin().exchanges.get)
    batch: list[NewEvent] = []
    first_line = size = 0
    with output.progress("Checking") as show:
        for count, (line, event) in enumerate(read_events(text, source)):
            try:
                (draft,) = events.check_one(event)
                find_exchange(event.exchange)
            except (InvalidInput, NotFound, Forbidden) as error:
                is_foreign = isinstance(error, Forbidden) and event.tenant is not None
                cause = (
                    f"this is for {event.tenant!r}: give that as --tenant" if is_foreign else error
                )
                raise InvalidInput(f"{source}, line {line}: {cause}") from None
            if len(batch) == MAX_BATCH or size + draft.size > MAX_BATCH_BYTES:
                yield first_line, batch
                show(count)
                batch, size = [], 0
            first_line = first_line if batch else line
            batch.append(event)
            size += draft.size
    if batch:
        yield first_line, batch
