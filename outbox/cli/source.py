"""`outbox source`: the URLs at which providers' webhooks become events."""

from typing import TYPE_CHECKING, Any

import click

from outbox.cli import files, output
from outbox.cli.common import (
    any_tenant,
    confirm,
    every,
    given,
    managing,
    one_tenant,
    together,
    yes_option,
)
from outbox.security.providers import OPTIONS, PROVIDERS

if TYPE_CHECKING:
    from outbox.manage.views import SourceInfo

_secret = click.option(
    "--secret",
    prompt="The provider's secret",
    hide_input=True,
    metavar="TEXT|@FILE",
    callback=lambda _, __, text: files.text_or_file(text, "--secret")[0],
    help="The provider's signing secret. Without it, you are asked.",
)
_options = together(
    click.option("--description", help="What it is for."),
    *(
        click.option(f"--{name.replace('_', '-')}", help=f"For {provider}. {meaning}")
        for name, (provider, _, meaning) in OPTIONS.items()
    ),
)


@click.group()
def source() -> None:
    """Receive the webhooks of Stripe, GitHub and others as events."""


@source.command()
@click.argument("name")
@click.argument("provider", type=click.Choice(list(PROVIDERS)))
@_secret
@_options
@one_tenant
def add(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Add a source, and print the URL to give the provider."""
    with managing(tenant) as admin:
        _report("Added", admin.sources.add(name, **given(**options)), as_json)


@source.command("list")
@any_tenant
def list_(tenant: str, as_json: bool) -> None:
    """List the sources."""
    with managing(tenant) as admin:
        found = list(every(admin.sources.list))
    output.listing(
        found,
        ["Tenant", "Name", "Provider", "URL"],
        lambda one: [one.tenant, one.name, one.provider, one.url],
        as_json,
        empty="There is no source.",
    )


@source.command()
@click.argument("name")
@one_tenant
def show(name: str, tenant: str, as_json: bool) -> None:
    """Show a source, and why it has refused requests."""
    with managing(tenant) as admin:
        found = admin.sources.get(name)
    if as_json:
        output.emit(found)
        return
    output.facts(
        {"URL": found.url, "Provider": found.provider, "Description": found.description or None}
        | {option.replace("_", " ").capitalize(): getattr(found, option) for option in OPTIONS}
        | {"Old secret until": found.overlap_until}
    )
    rows = ([one.at, one.count, one.reason] for one in found.refusals)
    output.table(["Last refused", ">Requests", "Reason"], rows, empty="It has refused nothing.")


@source.command()
@click.argument("name")
@click.option("--provider", type=click.Choice(list(PROVIDERS)), help="Who signs the requests.")
@_options
@one_tenant
def update(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Change a source. An empty value removes an option."""
    with managing(tenant) as admin:
        _report("Updated", admin.sources.update(name, **given(**options)), as_json)


@source.command()
@click.argument("name")
@_secret
@click.option("--overlap", default="24h", show_default=True, help="How long the old one works too.")
@one_tenant
def rotate(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Accept a new secret."""
    with managing(tenant) as admin:
        _report("Rotated the secret of", admin.sources.rotate_secret(name, **options), as_json)


@source.command()
@click.argument("name")
@yes_option
@one_tenant
def delete(name: str, yes: bool, tenant: str, as_json: bool) -> None:
    """Delete a source. The events that it made stay."""
    with managing(tenant) as admin:
        found = admin.sources.get(name)
        confirm(f"Delete {name}, and refuse its provider's requests?", yes)
        admin.sources.delete(name)
    _report("Deleted", found, as_json)


def _report(done: str, found: "SourceInfo", as_json: bool) -> None:
    output.result(found, f"{done} the source {found.name}: {found.url}", as_json)
