"""`outbox endpoint`: adding and changing. `endpoint_reports` has the commands that show."""

import json
from typing import TYPE_CHECKING, Any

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
from outbox.errors import InvalidInput
from outbox.model.endpoint import DEFAULT_MAX_CONCURRENCY
from outbox.model.names import DEFAULT_EXCHANGE, EVERY_TENANT
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.manage.views import EndpointInfo


@click.group(commands=endpoint_reports.COMMANDS)
def endpoint() -> None:
    """Add, inspect and control destinations."""


def _read_object(_: Any, __: Any, text: str | None) -> Any:
    try:
        value = json.loads("{}" if text is None else text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InvalidInput('--transport-options must be a JSON object, such as {"region": "x"}')
    return value


_limits = together(
    click.option(
        "--max-concurrency",
        type=int,
        metavar="N",
        help=f"Deliveries in flight at once. A new endpoint has {DEFAULT_MAX_CONCURRENCY}.",
    ),
    click.option("--rate-limit", type=float, metavar="N", help="Deliveries a second."),
    click.option(
        "--block-on-failure/--no-block-on-failure",
        default=None,
        help="Whether a delivery that failed for good stops its ordering key.",
    ),
)
_new = together(
    click.option(
        "--key",
        "keys",
        multiple=True,
        required=True,
        metavar="PATTERN",
        help="Routing keys to receive: 'order.*', or '#' for all. Repeat it for more.",
    ),
    click.option(
        "--source", default=DEFAULT_EXCHANGE, show_default=True, help="The exchange to bind from."
    ),
    _limits,
)
_transport = click.option(
    "--transport-options", callback=_read_object, metavar="JSON", help="For kombu's transport."
)
_secret = click.option("--secret", metavar="whsec_...", help="Without it, one is made and printed.")
_method = click.option("--method", help="A new webhook has POST.")


@endpoint.command()
@click.argument("name")
@click.argument("url")
@_new
@_secret
@click.option("--signing", type=click.Choice(["hmac", "ed25519"]), help="[default: hmac]")
@header_option
@_method
@one_tenant
def add(name: str, url: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Add a webhook."""
    with managing(tenant) as admin:
        added = admin.endpoints.add(name, url, **given(**options))
        made = admin.endpoints.secret(name) if options["secret"] is None else None
    if as_json:
        output.emit(added.as_json() | given(secret=made))
        return
    _report("Added", added, as_json)
    if made:
        output.say(f"Its receiver verifies signatures with: {made}")


@endpoint.command("add-celery")
@click.argument("name")
@click.argument("broker_url")
@click.argument("task")
@_new
@click.option("--queue", help="[default: celery]")
@_transport
@one_tenant
def add_celery(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Add a task of another Celery app."""
    with managing(tenant) as admin:
        _report("Added", admin.endpoints.add_celery(name, **given(**options)), as_json)


@endpoint.command("add-kombu")
@click.argument("name")
@click.argument("broker_url")
@click.argument("exchange")
@_new
@click.option("--exchange-type", help="topic, direct, fanout or headers.  [default: topic]")
@click.option("--routing-key", help="For every message.  [default: the event's]")
@_transport
@one_tenant
def add_kombu(name: str, tenant: str, as_json: bool, **options: Any) -> None:
    """Add an exchange on a message broker."""
    with managing(tenant) as admin:
        _report("Added", admin.endpoints.add_kombu(name, **given(**options)), as_json)


@endpoint.command()
@click.argument("name")
@click.option("--url", help="The webhook's, or the broker's.")
@header_option
@click.option("--no-headers", is_flag=True, help="Remove all headers.")
@_method
@_limits
@click.option("--no-rate-limit", is_flag=True, help="Lift the rate limit.")
@one_tenant
def update(
    name: str, no_headers: bool, no_rate_limit: bool, tenant: str, as_json: bool, **options: Any
) -> None:
    """Change an endpoint. --header replaces all of its headers."""
    changes = given(**options)
    cleared: dict[str, Any] = {"headers": {}} if no_headers else {}
    cleared |= {"rate_limit": None} if no_rate_limit else {}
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
@_secret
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
    message = f"{done} the endpoint {found.name}: {endpoint_reports.destination(found)}"
    output.result(found, message, as_json)
