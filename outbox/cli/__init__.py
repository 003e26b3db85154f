"""The `outbox` command. Commands import what is heavy when they run, so that help is quick."""

import io
import sys

import click

from outbox.cli.apply import apply
from outbox.cli.demo import demo
from outbox.cli.dev import dev
from outbox.cli.endpoint import endpoint
from outbox.cli.events import events, show
from outbox.cli.exchange import exchange
from outbox.cli.failures import Commands
from outbox.cli.lifetime import short_lived
from outbox.cli.publish import publish
from outbox.cli.replay import cancel, replay
from outbox.cli.serve import serve
from outbox.cli.status import doctor, init, status
from outbox.cli.tail import tail
from outbox.cli.token import token


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="celery-mongo-outbox")
def cli() -> None:
    """A transactional outbox for MongoDB, delivered through Celery."""


cli.add_command(apply)
cli.add_command(cancel)
cli.add_command(demo)
cli.add_command(dev)
cli.add_command(doctor)
cli.add_command(endpoint)
cli.add_command(events)
cli.add_command(exchange)
cli.add_command(init)
cli.add_command(publish)
cli.add_command(replay)
cli.add_command(serve)
cli.add_command(show)
cli.add_command(status)
cli.add_command(tail)
cli.add_command(token)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that is not UTF-8
    with short_lived():
        cli(prog_name="outbox")
