"""`outbox dev`."""

import click

_PORT = click.IntRange(1, 65535)


@click.command()
@click.option("--port", type=_PORT, help="For the API and dashboard.  [default: 8000 if free]")
@click.option("--flower-port", type=_PORT, help="For Flower.  [default: 5555 if free]")
def dev(port: int | None, flower_port: int | None) -> None:
    """Run the whole stack on loopback, keeping its data in .outbox/.

    Starts MongoDB and Redis, unless the settings name them, then a worker, beat, Flower and the
    HTTP API. Other outbox commands in this folder find them. Ctrl-C stops everything.
    """
    from outbox.local.dev import run

    run(api_port=port, flower_port=flower_port)
