"""`outbox token`."""

import click

from outbox.cli import flags, output
from outbox.cli.session import admin, all_items


@click.group()
def token() -> None:
    """Manage tenants' tokens for the HTTP API and the dashboard, and links to the portal."""


@token.command()
@click.option("--name", default="", help="A label, such as who has it.")
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    type=click.Choice(["read", "manage", "publish"]),
    help="What it may do. Repeat it for more.  [default: all]",
)
@click.option("--expires-in", metavar="DURATION", help="Such as 12h or 90d.  [default: never]")
@flags.one_tenant
def create(name: str, scopes: tuple[str, ...], expires_in: str | None) -> None:
    """Create a token for one tenant. It is printed this once.

    With --tenant '*' --scope read, it reads every tenant and changes nothing.
    """
    created = admin().tokens.create(name, scopes=scopes or None, expires_in=expires_in)
    if not output.wants_json():
        output.note(
            f"Created the token {created.id} for {created.tenant}. It cannot be shown again:"
        )
    output.result(created, created.token)


@token.command("portal-link")
@click.option("--expires-in", default="1h", show_default=True, metavar="DURATION")
@click.option("--read-only", is_flag=True, help="Let the customer look, and change nothing.")
@flags.one_tenant
def portal_link(expires_in: str, read_only: bool) -> None:
    """Print a link that signs a customer in to the portal. It needs OUTBOX_PUBLIC_URL."""
    link = admin().tokens.create_portal_link(expires_in=expires_in, read_only=read_only)
    output.result(link, link.url)


@token.command("list")
@flags.any_tenant
def list_() -> None:
    """List tokens, without their text."""
    output.listing(
        all_items(admin().tokens.list),
        lambda one: {
            "Tenant": one.tenant,
            "Id": one.id,
            "Name": one.name,
            "Scopes": ", ".join(one.scopes),
            "Created": one.created_at,
            "Expires": one.expires_at or "never",
        },
        empty="There is no token.",
    )


@token.command()
@click.argument("token_id", metavar="ID")
@flags.any_tenant
def revoke(token_id: str) -> None:
    """Revoke a token or a portal link by its id."""
    token_id = admin().tokens.revoke(token_id)
    output.result({"id": token_id}, f"Revoked the token {token_id}.")
