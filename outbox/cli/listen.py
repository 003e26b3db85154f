"""`outbox listen`."""

import asyncio
from typing import TYPE_CHECKING

import click

from outbox.cli import flags, output
from outbox.cli.session import admin
from outbox.model.reply import Outcome, Reply

if TYPE_CHECKING:
    from outbox.manage.consumer import Consumer
    from outbox.model.message import Message


@click.command()
@click.argument("name")
@click.argument("url")
@click.option("--server", metavar="URL", help="Of `outbox serve`. Without it, MongoDB is used.")
@click.option(
    "--token", envvar="PULL_SECRET", show_envvar=True, help="The endpoint's secret, for --server."
)
@click.option("--secret", metavar="whsec_...", help="To sign with. Without it, one is printed.")
@click.option("--once", is_flag=True, help="Stop when no event is due.")
@flags.one_tenant
def listen(
    name: str, url: str, server: str | None, token: str | None, secret: str | None, once: bool
) -> None:
    """Pass a pull endpoint's events to a local URL as signed webhooks, for development."""
    from outbox.local.listener import RemoteConsumer, forward, signing_secret

    def report(message: "Message", reply: Reply) -> None:
        error = None if reply.outcome is Outcome.SUCCEEDED else reply.error
        result = {"eventId": message.event_id, "statusCode": reply.status_code, "error": error}
        line = f"{message.routing_key}  {message.event_id}  {error or reply.summary}"
        output.result(result, line)

    consumer: Consumer | RemoteConsumer
    if server is None:
        consumer, token = admin().endpoints.consumer(name), admin().endpoints.secret(name)
    elif token:
        consumer = RemoteConsumer(server, name, token.strip())
    else:
        raise click.UsageError("--server needs the endpoint's secret: set PULL_SECRET.")
    if secret is None:
        secret = signing_secret(token)
        output.note(f"The receiver verifies signatures with: {secret}")
    asyncio.run(forward(consumer, url, secret, report, once=once))
