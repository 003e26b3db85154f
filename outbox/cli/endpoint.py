"""`outbox endpoint`: adding and changing. `endpoint_reports` has the commands that show."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

import click

from outbox.cli import endpoint_reports, output
from outbox.cli.common import (
    confirm,
    given,
    header_option,
    json_option,
    managing,
    one_tenant,
    together,
    yes_option,
)
from outbox.endpoints.kinds import Spec, addable_kinds, changeable_fields
from outbox.endpoints.options import KEYS, OPTIONS, SOURCE, Option
from outbox.errors import InvalidInput
from outbox.model.endpoint import Kind
from outbox.model.names import EVERY_TENANT
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.manage.views import EndpointInfo


@click.group(commands=endpoint_reports.COMMANDS)
def endpoint() -> None:
    """Add, inspect and control destinations."""


def _read_object(_: Any, flag: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InvalidInput(f'{flag.opts[0]} must be a JSON object, such as {{"name": "value"}}')


def _flag(option: Option) -> Callable[[Any], Any]:
    """No flag has a default of its own, so that `update` can tell what was given."""
    flag, help_ = "--" + option.name.replace("_", "-"), option.help
    if option.required:
        return click.argument(option.name)
    if option.type is bool:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=help_)
    if option.type == dict[str, str]:
        return header_option
    if option.type == dict[str, Any]:
        return click.option(flag, callback=_read_object, metavar="JSON", help=help_)
    if option.default:
        help_ += f" A new endpoint has {option.default}."
    if choices := get_args(option.type):
        return click.option(flag, type=click.Choice(choices, case_sensitive=False), help=help_)
    return click.option(flag, type=option.type, help=help_)


def _add_command(kind: str, spec: Spec) -> None:
    @endpoint.command("add" if kind == Kind.WEBHOOK else f"add-{kind}", help=f"Add {spec.summary}.")
    @click.argument("name")
    @click.option(
        "--key", "keys", multiple=True, required=True, metavar="PATTERN",
        help=f"{KEYS.help} Repeat it for more.",
    )  # fmt: skip
    @together(*map(_flag, (*spec.fields, SOURCE, *OPTIONS)))
    @one_tenant
    def add(name: str, tenant: str, as_json: bool, **options: Any) -> None:
        with managing(tenant) as admin:
            added = admin.endpoints.add_kind(kind, name, **given(**options))
            is_made = kind == Kind.WEBHOOK and options["secret"] is None
            made = admin.endpoints.secret(name) if is_made else None
        if as_json:
            output.emit(added.as_json() | given(secret=made))
            return
        _report("Added", added, as_json)
        if made:
            output.say(f"Its receiver verifies signatures with: {made}")


for _kind, _spec in addable_kinds().items():
    _add_command(_kind, _spec)

# What `--no-NAME` sets each of these to.
_REMOVED: dict[str, Any] = {"headers": {}} | {
    one.name: None for one in OPTIONS if one.default is None
}


def _removal_flag(name: str) -> Callable[[Any], Any]:
    words = name.replace("_", " ")
    return click.option(f"--no-{name.replace('_', '-')}", is_flag=True, help=f"Remove the {words}.")


@endpoint.command()
@click.argument("name")
@together(*map(_flag, (*changeable_fields(), *OPTIONS)), *map(_removal_flag, _REMOVED))
@one_tenant
def update(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Change an endpoint. --header replaces all of its headers."""
    cleared = {option: value for option, value in _REMOVED.items() if options.pop(f"no_{option}")}
    changes = given(**options)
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
@click.option("--overlap", default="24h", show_default=True, help="How long the old one signs too.")
@one_tenant
def rotate(name: str, secret: str | None, overlap: str, tenant: str, as_json: bool) -> None:
    """Sign with a new secret."""
    with managing(tenant) as admin:
        new = admin.endpoints.rotate_secret(name, secret=secret, overlap=overlap)
    made = new if secret is None else None
    if as_json:
        output.emit(given(name=name, secret=made))
        return
    output.say(f"Rotated the secret of {name}. The old one signs too for {overlap}.")
    if made:
        output.say(f"Its receiver verifies signatures with: {made}")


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
        f"Resealed {counted(count, 'endpoint')}. None needs an old key now.",
        as_json,
    )


def _report(done: str, found: "EndpointInfo", as_json: bool) -> None:
    message = f"{done} the endpoint {found.name}: {found.destination}"
    output.result(found, message, as_json)
