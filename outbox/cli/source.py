"""`outbox source`: the URLs at which providers' webhooks become events."""

from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from outbox.cli import files, flags, output
from outbox.cli.session import admin, all_items, confirm, without_none
from outbox.errors import InvalidInput
from outbox.security.providers import OPTIONS, PROVIDERS

if TYPE_CHECKING:
    from outbox.manage.views import SourceInfo


def _read_secret(context: click.Context, _: click.Parameter, text: str) -> str:
    """What is typed at the prompt is the secret itself, even if it starts with "@"."""
    if context.get_parameter_source("secret") is ParameterSource.PROMPT:
        return text
    try:
        return files.text_or_file(text, "--secret")[0]
    except InvalidInput:  # Its message would quote what may be the secret.
        raise InvalidInput(
            "--secret starts with @, but names no text file that can be read: check the path, "
            "or leave the flag out and type the secret"
        ) from None


_secret = click.option(
    "--secret",
    prompt="The provider's secret",
    hide_input=True,
    metavar="TEXT|@FILE",
    callback=_read_secret,
    help="The provider's signing secret. Without it, you are asked.",
)
_options = flags.together(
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
@flags.one_tenant
def add(name: str, **options: Any) -> None:
    """Add a source, and print the URL to give the provider."""
    _report("Added", admin().sources.add(name, **without_none(**options)))


@source.command("list")
@flags.any_tenant
def list_() -> None:
    """List the sources."""
    output.listing(
        all_items(admin().sources.list),
        lambda one: {
            "Tenant": one.tenant,
            "Name": one.name,
            "Provider": one.provider,
            "URL": one.url,
        },
        empty="There is no source.",
    )


@source.command()
@click.argument("name")
@flags.one_tenant
def show(name: str) -> None:
    """Show a source, and why it has refused requests."""
    found = admin().sources.get(name)
    if output.printed_as_json(found):
        return
    output.facts(
        {"URL": found.url, "Provider": found.provider, "Description": found.description or None}
        | {option.replace("_", " ").capitalize(): getattr(found, option) for option in OPTIONS}
        | {"Old secret until": found.overlap_until}
    )
    output.table(
        (
            {"Last refused": one.at, ">Requests": one.count, "Reason": one.reason}
            for one in found.refusals
        ),
        empty="It has refused nothing.",
    )


@source.command()
@click.argument("name")
@click.option("--provider", type=click.Choice(list(PROVIDERS)), help="Who signs the requests.")
@_options
@flags.one_tenant
def update(name: str, **options: Any) -> None:
    """Change a source. An empty value removes an option."""
    _report("Updated", admin().sources.update(name, **without_none(**options)))


@source.command()
@click.argument("name")
@_secret
@click.option("--overlap", default="24h", show_default=True, help="How long the old one works too.")
@flags.one_tenant
def rotate(name: str, **options: Any) -> None:
    """Accept a new secret."""
    _report("Rotated the secret of", admin().sources.rotate_secret(name, **options))


@source.command()
@click.argument("name")
@flags.yes
@flags.one_tenant
def delete(name: str, yes: bool) -> None:
    """Delete a source. The events that it made stay."""
    found = admin().sources.get(name)
    confirm(f"Delete {name}, and refuse its provider's requests?", yes)
    admin().sources.delete(name)
    _report("Deleted", found)


def _report(done: str, found: "SourceInfo") -> None:
    output.result(found, f"{done} the source {found.name}: {found.url}")
