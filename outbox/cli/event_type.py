"""`outbox event-type`: the catalogue of events that customers may subscribe to."""

import json
from typing import Any

import click

from outbox.cli import files, output
from outbox.cli.common import confirm, every, json_option, managing, yes_option
from outbox.model.names import EVERY_TENANT


@click.group("event-type")
def event_type() -> None:
    """Manage the event types that customers may subscribe to."""


@event_type.command()
@click.argument("routing_key")
@click.option("--description", default="", help="What the event means, in a customer's words.")
@click.option("--example", metavar="JSON", help="A sample payload, as JSON text or @FILE.")
@click.option("--schema", metavar="JSON", help="The payload's JSON Schema, as text or @FILE.")
@json_option
def put(
    routing_key: str, description: str, example: str | None, schema: str | None, as_json: bool
) -> None:
    """Add an event type, or replace all of it. The example must fit the schema."""
    values = _read(example, "--example"), _read(schema, "--schema")
    with managing(EVERY_TENANT) as admin:
        saved = admin.event_types.put(routing_key, description, *values)
    output.result(saved, f"Saved the event type {routing_key}.", as_json)


def _read(argument: str | None, option: str) -> Any:
    from outbox.cli.event_file import read_value

    return None if argument is None else read_value(*files.text_or_file(argument, option))


@event_type.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the event types."""
    with managing(EVERY_TENANT) as admin:
        found = list(every(admin.event_types.list))
    output.listing(
        found,
        ["Name", "Schema", "Description"],
        lambda one: [one.routing_key, "" if one.schema is None else "yes", one.description],
        as_json,
        empty="There is no event type.",
    )


@event_type.command()
@click.argument("routing_key")
@json_option
def show(routing_key: str, as_json: bool) -> None:
    """Show an event type with its example and its schema."""
    with managing(EVERY_TENANT) as admin:
        found = admin.event_types.get(routing_key)
    if as_json:
        output.emit(found)
        return
    output.facts({"Routing key": found.routing_key, "Description": found.description or None})
    for title, value in {"Example": found.example, "Schema": found.schema}.items():
        if value is not None:
            output.say()
            output.say(output.Styled(title, "bold"))
            output.block(json.dumps(value, indent=2, ensure_ascii=False))


@event_type.command()
@click.argument("routing_key")
@yes_option
@json_option
def delete(routing_key: str, yes: bool, as_json: bool) -> None:
    """Delete an event type. Endpoints made in the portal stop receiving it."""
    with managing(EVERY_TENANT) as admin:
        found = admin.event_types.get(routing_key)
        confirm(f"Delete {routing_key}, and stop sending it to portal endpoints?", yes)
        admin.event_types.delete(routing_key)
    output.result(found, f"Deleted the event type {routing_key}.", as_json)
