"""`outbox token`."""

import click

from outbox.cli import output
from outbox.cli.common import any_tenant, every, managing, one_tenant


@click.group()
def token() -> None:
    """Manage tenants' tokens for the HTTP API and the dashboard."""


@token.command()
@click.option("--name", default="", help="A label, such as who has it.")
@one_tenant
def create(name: str, tenant: str, as_json: bool) -> None:
    """Create a token for one tenant. It is printed this once."""
    with managing(tenant) as admin:
        created = admin.tokens.create(name)
    if not as_json:
        output.note(f"Created the token {created.id} for {tenant}. It cannot be shown again:")
    output.result(created, created.token, as_json)


@token.command("list")
@any_tenant
def list_(tenant: str, as_json: bool) -> None:
    """List tokens, without their text."""
    with managing(tenant) as admin:
        found = list(every(admin.tokens.list))
    output.listing(
        found,
        ["Tenant", "Id", "Name", "Created"],
        lambda one: [one.tenant, one.id, one.name, one.created_at],
        as_json,
        empty="There is no token.",
    )


@token.command()
@click.argument("token_id", metavar="ID")
@any_tenant
def revoke(token_id: str, tenant: str, as_json: bool) -> None:
    """Revoke a token by its id."""
    with managing(tenant) as admin:
        admin.tokens.revoke(token_id)
    output.result({"id": token_id}, f"Revoked the token {token_id}.", as_json)
