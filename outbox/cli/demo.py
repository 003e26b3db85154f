"""`outbox demo`."""

import click


@click.command()
def demo() -> None:
    """Watch three nodes deliver ten events, through failures and the leader's death.

    Runs in a scratch folder, checks what the receiver got, and leaves nothing behind.
    """
    from outbox.local.demo import run

    run()
