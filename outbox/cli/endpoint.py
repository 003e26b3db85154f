"""`outbox endpoint`: adding and changing. `endpoint_reports` has the commands that show."""

from typing import TYPE_CHECKING, Any

import click

from outbox.cli import endpoint_reports, output
from outbox.cli.common import (
    confirm,
    given,
    json_option,
    managing,
    one_tenant,
    yes_option,
)
from outbox.cli.endpoint_flags import flags, gathered, removal_flags
from outbox.endpoints.kinds import Spec, addable_kinds, changeable_fields, spec_of
from outbox.endpoints.options import ALL_OPTIONS, KEYS, SOURCE
from outbox.model.endpoint import Kind
from outbox.model.names import EVERY_TENANT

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
    @flags((*spec.fields, SOURCE, *spec.options))
    @one_tenant
    def add(name: str, tenant: str, as_json: bool, **options: Any) -> None:
        with managing(tenant) as admin:
            added = admin.endpoints.add_kind(kind, name, **gathered(options, spec.options))
            is_made = spec.secret and options.get("secret") is None
            made = admin.endpoints.secret(name) if is_made else None
        if as_json:
            output.emit(added.as_json() | given(secret=made))
            return
        _report("Added", added, as_json)
        if made and spec.secret:
            output.say(f"{spec.secret.use}: {made}")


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
@flags((*changeable_fields(), SOURCE, *ALL_OPTIONS))
@removal_flags(_REMOVED)
@one_tenant
def update(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Change an endpoint. --header replaces all of its headers."""
    cleared = {option: value for option, value in _REMOVED.items() if options.pop(f"no_{option}")}
    changes = gathered(options | {"keys": options["keys"] or None}, ALL_OPTIONS)
    if changes.keys() & cleared.keys():
        raise click.UsageError("Give an option or its --no- form, not both.")
    if not changes and not cleared:
        raise click.UsageError("Give at least one option to change.")
    with managing(tenant) as admin:
        _report("Updated", admin.endpoints.update(name, **changes, **cleared), as_json)


@endpoint.command()
@click.argument("name")
@one_tenant
def pause(name: str, tenant: str, as_json: bool) -> None:
    """Hold its deliveries. None is lost."""
    with managing(tenant) as admin:
        _report("Paused", admin.endpoints.pause(name), as_json)


@endpoint.command()
@click.argument("name")
@one_tenant
def resume(name: str, tenant: str, as_json: bool) -> None:
    """Send again, whether it was paused, disabled or backing off."""
    with managing(tenant) as admin:
        _report("Resumed", admin.endpoints.resume(name), as_json)


@endpoint.command()
@click.argument("name")
@click.option("--secret", metavar="whsec_...", help="Without it, one is made and printed.")
@click.option("--overlap", default="24h", show_default=True, help="How long the old one works too.")
@one_tenant
def rotate(name: str, secret: str | None, overlap: str, tenant: str, as_json: bool) -> None:
    """Change to a new secret."""
    with managing(tenant) as admin:
        new = admin.endpoints.rotate_secret(name, secret=secret, overlap=overlap)
        kinds_secret = spec_of(admin.endpoints.get(name).kind).secret
    made = new if secret is None else None
    if as_json:
        output.emit(given(name=name, secret=made))
        return
    output.say(f"Rotated the secret of {name}. The old one works too for {overlap}.")
    if made and kinds_secret:
        output.say(f"{kinds_secret.use}: {made}")


@endpoint.command()
@click.argument("name")
@yes_option
@one_tenant
def delete(name: str, yes: bool, tenant: str, as_json: bool) -> None:
    """Delete it with its bindings. Its pending deliveries fail."""
    with managing(tenant) as admin:
        found = admin.endpoints.get(name)
        confirm(f"Delete {name}? Its pending deliveries fail, and cannot be replayed", yes)
        with output.progress("Ending its deliveries"):
            admin.endpoints.delete(name)
    _report("Deleted", found, as_json)


@endpoint.command()
@json_option
def reseal(as_json: bool) -> None:
    """Encrypt all secrets under a new OUTBOX_SECRET_KEY.

    The key before it must be in OUTBOX_OLD_SECRET_KEYS.
    """
    with managing(EVERY_TENANT) as admin, output.progress("Resealing"):
        count = admin.endpoints.reseal()
    output.result(
        {"resealed": count},
        f"Resealed {count:,} of the endpoints and sources. None needs an old key now.",
        as_json,
    )


def _report(done: str, found: "EndpointInfo", as_json: bool) -> None:
    message = f"{done} the endpoint {found.name}: {found.destination}"
    output.result(found, message, as_json)
