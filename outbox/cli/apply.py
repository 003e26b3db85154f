"""`outbox apply`."""

import os

import click

from outbox.cli import files, flags, output
from outbox.cli.session import connection
from outbox.errors import InvalidInput
from outbox.model.names import DEFAULT_TENANT
from outbox.ops.wording import counted


@click.command()
@click.argument("path", metavar="FILE")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--prune", is_flag=True, help="Remove other bindings to what the file declares.")
@click.option("--tenant", metavar="NAME", help="[default: the file's, else default]")
@flags.json
def apply(path: str, dry_run: bool, prune: bool, tenant: str | None) -> None:
    """Declare endpoints, sources and routes from a TOML file.

    All of it is applied, or nothing. It never deletes an exchange, an endpoint or a source.
    """
    from outbox.manage.scope import check_tenant
    from outbox.ops.apply import apply_declaration
    from outbox.ops.declaration import TomlFile, read_declaration
    from outbox.settings import read_env_files

    file = TomlFile(files.source_name(path), files.read_text(path))
    declared = read_declaration(file, read_env_files() | {n: v for n, v in os.environ.items() if v})
    named = {check_tenant(name) for name in (tenant, declared.tenant) if name is not None}
    if len(named) > 1:
        raise InvalidInput(f"{file.name} is for the tenant {declared.tenant!r}: leave --tenant out")
    tenant = named.pop() if named else DEFAULT_TENANT
    with output.progress("Applying") as show:
        changes = apply_declaration(
            *connection(), tenant, declared, file, prune=prune, dry_run=dry_run, progress=show
        )
    if output.printed_as_json({"dryRun": dry_run, "changes": changes}):
        return
    output.table(
        {
            "Action": output.state(one.action),
            "Kind": one.kind,
            "Name": one.name,
            "Fields": ", ".join(one.fields),
        }
        for one in changes
    )
    made = counted(sum(one.action in ("create", "update", "delete") for one in changes), "change")
    output.say(f"Dry run: {made} to make, and none was made." if dry_run else f"Made {made}.")
    if any(one.action == "undeclared" for one in changes):
        output.say("Undeclared bindings still route events. --prune removes them.")
