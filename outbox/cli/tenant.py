"""`outbox tenant`: a tenant's limits, its export and its erasure."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import click

from outbox.cli import flags, output
from outbox.cli.session import admin, all_items, confirm_erasure
from outbox.errors import InvalidInput
from outbox.ops.wording import counted

if TYPE_CHECKING:
    from outbox.manage.views import TenantLimits


@click.group()
def tenant() -> None:
    """List, limit, export and erase tenants."""


@tenant.command("list")
@click.option("--prefix", default="", help="Only names that start with this.")
@flags.json
def list_(prefix: str) -> None:
    """List the tenants that have an endpoint."""
    found = all_items(admin().tenants.list, prefix=prefix)
    output.listing(found, lambda one: {"Name": one.name}, empty="No tenant matches.")


@tenant.command()
@click.argument("name")
@flags.json
def limits(name: str) -> None:
    """Show the limits on a tenant's tokens. The NAME '*' shows the defaults."""
    _show_limits(admin().tenants.limits(name))


@tenant.command("set-limits")
@click.argument("name")
@click.option("--max-concurrency", type=int, help="The highest cap that it may give an endpoint.")
@click.option("--publish-rate", type=float, help="Events a second that it may publish over HTTP.")
@click.option("--max-endpoints", type=int, help="The most webhooks that it may have.")
@click.option("--max-timeout", type=float, help="The longest timeout that it may set, in seconds.")
@click.option("--test-rate", type=float, help="Test events a second that it may send.")
@flags.json
def set_limits(name: str, **limits: Any) -> None:
    """Replace the limits on a tenant's tokens. The NAME '*' sets the defaults.

    A limit that you leave out returns to its default.
    """
    _show_limits(admin().tenants.set_limits(name, **limits))


def _show_limits(found: "TenantLimits") -> None:
    if output.printed_as_json(found):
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
    records = admin().tenants.export(name)
    with _destination(path) as file, output.progress("Exporting") as show:
        for count, record in enumerate(records):
            file.write(output.json_line(record) + "\n")
            show(count)
    output.note(f"Exported {counted(count, 'record')} of {name}.")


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
@flags.yes
@flags.json
def erase(name: str, yes: bool) -> None:
    """Erase a tenant's events, deliveries, endpoints and tokens, for good.

    If the command is interrupted, run it again: it goes on where it stopped.
    """
    confirm_erasure(f"everything of the tenant {name}", yes)
    with output.progress("Erasing") as show:
        erased = admin().tenants.erase(
            name, progress=lambda so_far: show(sum(vars(so_far).values()))
        )
    message = (
        f"Erased the tenant {name}, with {counted(erased.events, 'event')}, "
        f"{counted(erased.deliveries, 'delivery')} and {counted(erased.endpoints, 'endpoint')}."
    )
    output.result(erased, message)
