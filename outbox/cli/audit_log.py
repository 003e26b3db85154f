"""`outbox audit-log`."""

import json
from typing import Any

import click

from outbox.cli import flags, output
from outbox.cli.session import admin, first_items


@click.command("audit-log")
@click.option("--action", help="Only this action, such as endpoint.deleted.")
@click.option("--actor", help="Only this actor, or the token with this name or id.")
@click.option("--endpoint", help="Only what concerns the endpoint with this name.")
@click.option("--since", type=flags.Moment(-1), help="At or after this time: 2h, or ISO 8601.")
@click.option("--until", type=flags.Moment(-1), help="Before this time.")
@flags.paging
@flags.any_tenant
def audit_log(**wanted: Any) -> None:
    """List who changed what, and who read a secret, newest first."""
    output.listing(
        first_items(admin().audit_log.list, **wanted),
        lambda one: {
            "Tenant": one.tenant,
            "Time": one.at,
            "Who": f"{one.actor_name} ({one.actor})" if one.actor_name else one.actor,
            "Through": one.interface,
            "Action": one.action if one.confirmed else f"{one.action} (unconfirmed)",
            "Name": one.subject,
            "Details": json.dumps(one.details, ensure_ascii=False, default=str)
            if one.details
            else "",
        },
        empty="No entry matches.",
    )
