"""`outbox endpoint`: adding and changing. `endpoint_reports` has the other commands."""

from typing import TYPE_CHECKING, Any

import click

from outbox.cli import endpoint_reports, flags, output
from outbox.cli.endpoint_flags import flags_of, gathered, removal_flags
from outbox.cli.session import admin, confirm, without_none
from outbox.endpoints.kinds import Spec, addable_kinds, changeable_fields, spec_of
from outbox.endpoints.options import ALL_OPTIONS, KEYS, SOURCE
from outbox.model.endpoint import Kind

if TYPE_CHECKING:
    from outbox.manage.views import EndpointInfo


@click.group(commands=endpoint_reports.COMMANDS)
def endpoint() -> None:
    """Add, inspect and control destinations."""


def _add_command(kind: str, spec: Spec) -> None:
    @endpoint.command("add" if kind == Kind.WEBHOOK else f"add-{kind}", help=f"Add {spec.summary}.")
    @click.argument("name")
    @click.option(
        "--key", "keys", multiple=True, required=True, metavar="PATTERN",
        help=f"{KEYS.help} Repeat it for more.",
    )  # fmt: skip
    @flags_of((*spec.fields, SOURCE, *spec.options))
    @flags.one_tenant
    def add(name: str, **options: Any) -> None:
        added = admin().endpoints.add_kind(kind, name, **gathered(options, spec.options))
        is_made = spec.secret and options.get("secret") is None
        made = admin().endpoints.secret(name) if is_made else None
        line = f"Added the endpoint {name}: {added.destination}"
        output.result(added.as_json() | without_none(secret=made), line, _use_of(made, spec))


for _kind, _spec in addable_kinds().items():
    _add_command(_kind, _spec)

# What `--no-NAME` sets each of these to.
_REMOVED: dict[str, Any] = {"headers": {}} | {
    one.name: None for one in ALL_OPTIONS if one.default is None
}


@endpoint.command()
@click.argument("name")
@click.option(
    "--key", "keys", multiple=True, metavar="PATTERN",
    help="Replaces the endpoint's bindings from --source. Repeat it for more.",
)  # fmt: skip
@flags_of((*changeable_fields(), SOURCE, *ALL_OPTIONS))
@removal_flags(_REMOVED)
@flags.one_tenant
def update(name: str, **options: Any) -> None:
    """Change an endpoint. --header replaces all of its headers."""
    cleared = {option: value for option, value in _REMOVED.items() if options.pop(f"no_{option}")}
    changes = gathered(options | {"keys": options["keys"] or None}, ALL_OPTIONS)
    if changes.keys() & cleared.keys():
        raise click.UsageError("Give an option or its --no- form, not both.")
    if not changes and not cleared:
        raise click.UsageError("Give at least one option to change.")
    _report("Updated", admin().endpoints.update(name, **changes, **cleared))


@endpoint.command()
@click.argument("name")
@flags.one_tenant
def pause(name: str) -> None:
    """Hold its deliveries. None is lost."""
    _report("Paused", admin().endpoints.pause(name))


@endpoint.command()
@click.argument("name")
@flags.one_tenant
def resume(name: str) -> None:
    """Send again, whether it was paused, disabled or backing off."""
    _report("Resumed", admin().endpoints.resume(name))


@endpoint.command()
@click.argument("name")
@click.option("--secret", metavar="whsec_...", help="Without it, one is made and printed.")
@click.option("--overlap", default="24h", show_default=True, help="How long the old one works too.")
@flags.one_tenant
def rotate(name: str, secret: str | None, overlap: str) -> None:
    """Change to a new secret."""
    new = admin().endpoints.rotate_secret(name, secret=secret, overlap=overlap)
    made = new if secret is None else None
    output.result(
        without_none(name=name, secret=made),
        f"Rotated the secret of {name}. The old one works too for {overlap}.",
        _use_of(made, spec_of(admin().endpoints.get(name).kind)),
    )


@endpoint.command()
@click.argument("name")
@flags.yes
@flags.one_tenant
def delete(name: str, yes: bool) -> None:
    """Delete it with its bindings. Its pending deliveries fail."""
    found = admin().endpoints.get(name)
    confirm(f"Delete {name}? Its pending deliveries fail, and cannot be replayed", yes)
    with output.progress("Ending its deliveries"):
        admin().endpoints.delete(name)
    _report("Deleted", found)


@endpoint.command()
@flags.json
def reseal() -> None:
    """Encrypt all secrets under a new OUTBOX_SECRET_KEY.

    The key before it must be in OUTBOX_OLD_SECRET_KEYS.
    """
    with output.progress("Resealing"):
        count = admin().endpoints.reseal()
    line = f"Resealed {count:,} of the endpoints and sources. None needs an old key now."
    output.result({"resealed": count}, line)


def _use_of(secret: str | None, spec: Spec) -> str | None:
    return f"{spec.secret.use}: {secret}" if secret and spec.secret else None


def _report(done: str, found: "EndpointInfo") -> None:
    output.result(found, f"{done} the endpoint {found.name}: {found.destination}")
