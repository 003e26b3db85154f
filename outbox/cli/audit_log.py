"""`outbox audit-log`."""

import json
from typing import Any

import click

from outbox.cli import output
from outbox.cli.common import Moment, any_tenant, first, managing, paging


@click.command("audit-log")
@click.option("--action", help="Only this action, such as endpoint.deleted.")
@click.option("--actor", help="Only this actor, or the token with this name or id.")
@click.option("--endpoint", help="Only what concerns the endpoint with this name.")
@click.option("--since", type=Moment(-1), help="At or after this time: 2h, or ISO 8601.")
@click.option("--until", type=Moment(-1), help="Before this time.")
@paging
@any_tenant
def audit_log(limit: int, cursor: str | None, tenant: str, as_json: bool, **wanted: Any) -> None:
    """List who changed what, and who read a secret, newest first."""
    with managing(tenant) as admin:
        found, cursor = first(limit, admin.audit_log.list, cursor, wanted)
    output.page(
        found,
        cursor,
        ["Tenant", "Time", "Who", "Through", "Action", "Name", "Details"],
        lambda one: [
            one.tenant,
            one.at,
            f"{one.actor_name} ({one.actor})" if one.actor_name else one.actor,
            one.interface,
            one.action if one.confirmed else f"{one.action} (unconfirmed)",
            one.subject,
            json.dumps(one.details, ensure_ascii=False, default=str) if one.details else None,
        ],
        as_json,
        empty="No entry matches.",
    )
