"""`outbox event-type`: the catalogue of events that customers may subscribe to."""

import json
from typing import Any

import click

from outbox.cli import files, flags, output
from outbox.cli.session import admin, all_items, confirm


@click.group("event-type")
def event_type() -> None:
    """Manage the event types that customers may subscribe to."""


@event_type.command()
@click.argument("routing_key")
@click.option("--description", default="", help="What the event means, in a customer's words.")
@click.option("--example", metavar="JSON", help="A sample payload, as JSON text or @FILE.")
@click.option("--schema", metavar="JSON", help="The payload's JSON Schema, as text or @FILE.")
@flags.json
def put(routing_key: str, description: str, example: str | None, schema: str | None) -> None:
    """Add an event type, or replace all of it. The example must fit the schema."""
    values = _read(example, "--example"), _read(schema, "--schema")
    saved = admin().event_types.put(routing_key, description, *values)
    output.result(saved, f"Saved the event type {routing_key}.")


def _read(argument: str | None, option: str) -> Any:
    from outbox.cli.event_file import read_value

    return None if argument is None else read_value(*files.text_or_file(argument, option))


@event_type.command("list")
@flags.json
def list_() -> None:
    """List the event types."""
    output.listing(
        all_items(admin().event_types.list),
        lambda one: {
            "Name": one.routing_key,
            "Schema": "" if one.schema is None else "yes",
            "Description": one.description,
        },
        empty="There is no event type.",
    )


@event_type.command()
@click.argument("routing_key")
@flags.json
def show(routing_key: str) -> None:
    """Show an event type with its example and its schema."""
    found = admin().event_types.get(routing_key)
    if output.printed_as_json(found):
        return
    output.facts({"Routing key": found.routing_key, "Description": found.description or None})
    for title, value in {"Example": found.example, "Schema": found.schema}.items():
        if value is not None:
            output.heading(title)
            output.block(json.dumps(value, indent=2, ensure_ascii=False))


@event_type.command()
@click.argument("routing_key")
@flags.yes
@flags.json
def delete(routing_key: str, yes: bool) -> None:
    """Delete an event type. Endpoints made in the portal stop receiving it."""
    found = admin().event_types.get(routing_key)
    confirm(f"Delete {routing_key}, and stop sending it to portal endpoints?", yes)
    admin().event_types.delete(routing_key)
    output.result(found, f"Deleted the event type {routing_key}.")
