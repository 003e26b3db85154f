"""The options and the connection that the commands share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import click

from outbox.cli import output
from outbox.errors import InvalidInput
from outbox.model.durations import to_seconds
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT

if TYPE_CHECKING:
    from outbox.manage import Admin
    from outbox.manage.views import Page
    from outbox.settings import Settings
    from outbox.store import Store

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])

PAGE = 1000

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


one_tenant = together(
    click.option(
        "--tenant",
        default=DEFAULT_TENANT,
        show_default=True,
        metavar="NAME",
        help="The tenant to act on.",
    ),
    json_option,
)
any_tenant = together(
    click.option(
        "--tenant", default=EVERY_TENANT, metavar="NAME", help="Only this tenant.  [default: all]"
    ),
    json_option,
)
one_event = together(
    click.argument("event_id", required=False),
    click.option("--ref", help="The event's ref from `outbox events --json`, in place of its id."),
)


class Moment(click.ParamType[datetime]):
    """ISO 8601, or a duration that counts from now in the given direction."""

    name = "time"

    def __init__(self, direction: int) -> None:
        self._direction = direction

    def convert(self, value: Any, param: click.Parameter | None, ctx: Any) -> datetime:
        text = str(value).strip()
        try:
            if text[-1:].lower() in ("s", "m", "h", "d"):
                return datetime.now(UTC) + self._direction * timedelta(seconds=to_seconds(text))
            time = datetime.fromisoformat(text.upper())
        except ValueError:
            hint = "write a duration (15m, 2h, 7d) or a time (2030-01-31T12:00:00Z)"
            self.fail(f"{value!r:.100} is not a time: {hint}", param, ctx)
        return time if time.tzinfo else time.replace(tzinfo=UTC)


period = together(
    click.option(
        "--since",
        type=Moment(-1),
        help="Received at or after this time: 2h, or ISO 8601. "
        "FAILED deliveries go by when they failed.",
    ),
    click.option("--until", type=Moment(-1), help="Received before this time."),
)


paging = together(
    click.option(
        "--limit",
        "-n",
        type=click.IntRange(1, 100_000),
        default=20,
        show_default=True,
        help="List at most this many.",
    ),
    click.option("--cursor", help="Go on from the nextCursor of an earlier listing with --json."),
)


def read_headers(_: Any, __: Any, lines: tuple[str, ...]) -> dict[str, str] | None:
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon or name.strip() in headers:
            raise InvalidInput("write each --header once, as 'Name: value'")
        headers[name.strip()] = value.strip()
    return headers or None


header_option = click.option(
    "--header",
    "headers",
    multiple=True,
    callback=read_headers,
    metavar="'NAME: VALUE'",
    help="A header to send. Repeat the option for more.",
)


@contextmanager
def connected() -> Iterator[tuple["Store", "Settings"]]:
    from outbox.settings import load_settings
    from outbox.store import Store

    settings = load_settings()
    with closing(Store.connect(settings)) as store:
        yield store, settings


@contextmanager
def managing_with_store(tenant: str) -> Iterator[tuple["Admin", "Store", "Settings"]]:
    from outbox.manage import Admin

    with connected() as (store, settings):
        yield Admin.from_store(store, settings, tenant=tenant, interface="cli"), store, settings


@contextmanager
def managing(tenant: str) -> Iterator["Admin"]:
    with managing_with_store(tenant) as (admin, _, _):
        yield admin


def every(listing: Callable[..., "Page[T]"], *args: Any, **filters: Any) -> Iterator[T]:
    """Yield the items of every page of a listing."""
    filters.setdefault("limit", PAGE)
    page = listing(*args, **filters)
    yield from page
    while page.next_cursor:
        page = listing(*args, cursor=page.next_cursor, **filters)
        yield from page


def first(
    limit: int, listing: Callable[..., "Page[T]"], cursor: str | None, filters: dict[str, Any]
) -> tuple[list[T], str | None]:
    """Return up to `limit` items of a listing, and the cursor of the rest."""
    found: list[T] = []
    with output.progress("Searching", limit) as advance:
        while True:
            page = listing(cursor=cursor, limit=min(PAGE, limit - len(found)), **filters)
            found += page
            advance(len(page.items))
            if (cursor := page.next_cursor) is None or len(found) >= limit:
                return found, cursor


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def confirm(question: str, yes: bool) -> None:
    """Ask for confirmation on a terminal. A script is never asked."""
    if not yes and sys.stdin.isatty():
        click.confirm(question, abort=True, err=True)


def confirm_erasure(what: str, yes: bool) -> None:
    """An erasure cannot be undone, so even a script has to say yes."""
    if not yes and not sys.stdin.isatty():
        raise InvalidInput(f"this would erase {what} for good: add --yes to go ahead")
    confirm(f"Erase {what} for good?", yes)


yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
