"""The commands that run servers: `outbox serve`, `dev` and `demo`."""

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


@click.command()
@click.option("--port", type=_PORT, default=8000, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def serve(port: int, host: str) -> None:
    """Run the HTTP API and the dashboard.

    It needs OUTBOX_API_TOKEN. It keeps no state, so any number can run. Workers deliver.
    """
    from outbox.settings import load_settings
    from outbox.web import server

    server.serve(load_settings(), host, port)


@click.command()
def demo() -> None:
    """Watch three nodes deliver ten events, through failures and the leader's death.

    Runs in a scratch folder, checks what the receiver got, and leaves nothing behind.
    """
    from outbox.local.demo import run

    run()
