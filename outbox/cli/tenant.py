"""`outbox tenant`: a tenant's limits, its export and its erasure."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import click

from outbox.cli import output
from outbox.cli.common import confirm_erasure, every, json_option, managing, yes_option
from outbox.errors import InvalidInput
from outbox.model.names import EVERY_TENANT
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.manage.views import Erased, TenantLimits


@click.group()
def tenant() -> None:
    """List, limit, export and erase tenants."""


@tenant.command("list")
@click.option("--prefix", default="", help="Only names that start with this.")
@json_option
def list_(prefix: str, as_json: bool) -> None:
    """List the tenants that have an endpoint."""
    with managing(EVERY_TENANT) as admin:
        found = list(every(admin.tenants.list, prefix=prefix))
    output.listing(found, ["Name"], lambda one: [one.name], as_json, empty="No tenant matches.")


@tenant.command()
@click.argument("name")
@json_option
def limits(name: str, as_json: bool) -> None:
    """Show the limits on a tenant's tokens. The NAME '*' shows the defaults."""
    with managing(EVERY_TENANT) as admin:
        _show_limits(admin.tenants.limits(name), as_json)


@tenant.command("set-limits")
@click.argument("name")
@click.option("--max-concurrency", type=int, help="The highest cap that it may give an endpoint.")
@click.option("--publish-rate", type=float, help="Events a second that it may publish over HTTP.")
@click.option("--max-endpoints", type=int, help="The most webhooks that it may have.")
@click.option("--max-timeout", type=float, help="The longest timeout that it may set, in seconds.")
@click.option("--test-rate", type=float, help="Test events a second that it may send.")
@json_option
def set_limits(name: str, as_json: bool, **given: Any) -> None:
    """Replace the limits on a tenant's tokens. The NAME '*' sets the defaults.

    A limit that you leave out returns to its default.
    """
    with managing(EVERY_TENANT) as admin:
        _show_limits(admin.tenants.set_limits(name, **given), as_json)


def _show_limits(found: "TenantLimits", as_json: bool) -> None:
    if as_json:
        output.emit(found)
        return
    rate = found.publish_rate
    output.facts(
        {
            "Max concurrency": found.max_concurrency,
            "Publish rate": "no limit" if rate is None else f"{rate:g} events a second",
            "Max endpoints": found.max_endpoints,
            "Max timeout": f"{found.max_timeout:g}s",
            "Test rate": f"{found.test_rate:g} tests a second",
        }
    )


@tenant.command()
@click.argument("name")
@click.option("--output", "-o", "path", metavar="FILE", help="A new file.  [default: stdout]")
def export(name: str, path: str | None) -> None:
    """Write a tenant's history as JSON Lines, without its secrets.

    The last line has the type "end". An export without that line was cut short.
    """
    written = 0
    with managing(EVERY_TENANT) as admin:
        records = admin.tenants.export(name)
        with _destination(path) as file, output.progress("Exporting") as advance:
            for record in records:
                file.write(output.json_line(record) + "\n")
                written += 1
                advance(1)
    output.note(f"Exported {counted(written - 1, 'record')} of {name}.")


@contextmanager
def _destination(path: str | None) -> Iterator[TextIO]:
    """Only its owner may read the file, and an export that fails leaves none behind."""
    if path in (None, "-"):
        yield sys.stdout
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                yield file
        except BaseException:
            os.remove(path)
            raise
    except OSError as error:
        raise InvalidInput(f"cannot write {path} ({error.strerror}): name another file") from None


@tenant.command()
@click.argument("name")
@yes_option
@json_option
def erase(name: str, yes: bool, as_json: bool) -> None:
    """Erase a tenant's events, deliveries, endpoints and tokens, for good.

    If the command is interrupted, run it again: it goes on where it stopped.
    """
    confirm_erasure(f"everything of the tenant {name}", yes)
    with managing(EVERY_TENANT) as admin, output.progress("Erasing") as advance:
        shown = 0

        def moved(total: "Erased") -> None:
            nonlocal shown
            done = total.events + total.deliveries + total.endpoints
            advance(done - shown)
            shown = done

        erased = admin.tenants.erase(name, progress=moved)
    message = (
        f"Erased the tenant {name}, with {counted(erased.events, 'event')}, "
        f"{counted(erased.deliveries, 'delivery')} and {counted(erased.endpoints, 'endpoint')}."
    )
    output.result(erased, message, as_json)
