"""`outbox serve`."""

import click


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any but loopback needs OUTBOX_API_TOKEN.",
)
def serve(port: int, host: str) -> None:
    """Run the HTTP API and the dashboard.

    It keeps no state, so any number can run. Workers and beat do the delivering.
    """
    from outbox.settings import load_settings
    from outbox.web import server

    server.serve(load_settings(), host, port)
