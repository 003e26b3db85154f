"""`outbox token`."""

import click

from outbox.cli import output
from outbox.cli.common import any_tenant, every, managing, one_tenant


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
@one_tenant
def create(
    name: str, scopes: tuple[str, ...], expires_in: str | None, tenant: str, as_json: bool
) -> None:
    """Create a token for one tenant. It is printed this once.

    With --tenant '*' --scope read, it reads every tenant and changes nothing.
    """
    with managing(tenant) as admin:
        created = admin.tokens.create(name, scopes=scopes or None, expires_in=expires_in)
    if not as_json:
        output.note(f"Created the token {created.id} for {tenant}. It cannot be shown again:")
    output.result(created, created.token, as_json)


@token.command("portal-link")
@click.option("--expires-in", default="1h", show_default=True, metavar="DURATION")
@click.option("--read-only", is_flag=True, help="Let the customer look, and change nothing.")
@one_tenant
def portal_link(expires_in: str, read_only: bool, tenant: str, as_json: bool) -> None:
    """Print a link that signs a customer in to the portal. It needs OUTBOX_PUBLIC_URL."""
    with managing(tenant) as admin:
        link = admin.tokens.create_portal_link(expires_in=expires_in, read_only=read_only)
    output.result(link, link.url, as_json)


@token.command("list")
@any_tenant
def list_(tenant: str, as_json: bool) -> None:
    """List tokens, without their text."""
    with managing(tenant) as admin:
        found = list(every(admin.tokens.list))
    output.listing(
        found,
        ["Tenant", "Id", "Name", "Scopes", "Created", "Expires"],
        lambda one: [
            one.tenant,
            one.id,
            one.name,
            ", ".join(one.scopes),
            one.created_at,
            one.expires_at or "never",
        ],
        as_json,
        empty="There is no token.",
    )


@token.command()
@click.argument("token_id", metavar="ID")
@any_tenant
def revoke(token_id: str, tenant: str, as_json: bool) -> None:
    """Revoke a token or a portal link by its id."""
    with managing(tenant) as admin:
        admin.tokens.revoke(token_id)
    output.result({"id": token_id}, f"Revoked the token {token_id}.", as_json)
