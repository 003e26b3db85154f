"""The `outbox` command. Commands import what is heavy when they run, so that help is quick."""

import sys

import click

from outbox.cli.demo import demo
from outbox.cli.dev import dev
from outbox.errors import ConfigurationError, InvalidInput, OutboxError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="celery-mongo-outbox")
def cli() -> None:
    """A transactional outbox for MongoDB, delivered through Celery."""


cli.add_command(demo)
cli.add_command(dev)


def main() -> None:
    try:
        cli(prog_name="outbox")
    except OutboxError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, ConfigurationError | InvalidInput) else 1)
