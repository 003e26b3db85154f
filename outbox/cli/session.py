"""What the running command acts on. The connection opens on first use, and ends with it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import click

from outbox.cli import output
from outbox.errors import InvalidInput
from outbox.model.names import EVERY_TENANT

if TYPE_CHECKING:
    from outbox.manage import Admin
    from outbox.manage.views import Page
    from outbox.settings import Settings
    from outbox.store import Store

T = TypeVar("T")

PAGE = 1000


def connection() -> tuple["Store", "Settings"]:
    from outbox.settings import load_settings
    from outbox.store import Store

    ctx = click.get_current_context().find_root()
    if ctx.obj is None:
        settings = load_settings()
        ctx.obj = ctx.with_resource(closing(Store.connect(settings))), settings
    return ctx.obj  # type: ignore[no-any-return]


def admin() -> "Admin":
    """Manage the tenant of `--tenant`. A command without that option spans every tenant."""
    from outbox.manage import Admin

    meta = click.get_current_context().meta
    if "admin" not in meta:
        tenant = meta.get("--tenant", EVERY_TENANT)
        meta["admin"] = Admin.from_store(*connection(), tenant=tenant, interface="cli")
    return meta["admin"]  # type: ignore[no-any-return]


def all_items(listing: Callable[..., "Page[T]"], limit: int = PAGE, **filters: Any) -> Iterator[T]:
    """Yield the items of every page of a listing."""
    yield from (page := listing(limit=limit, **filters))
    while page.next_cursor:
        yield from (page := listing(cursor=page.next_cursor, limit=limit, **filters))


def first_items(
    listing: Callable[..., "Page[T]"], limit: int, cursor: str | None, **filters: Any
) -> "Page[T]":
    """Join pages of a listing, which may each be short, into one of up to `limit` items."""
    found: list[T] = []
    with output.progress("Searching", limit) as show:
        while True:
            page = listing(cursor=cursor, limit=min(PAGE, limit - len(found)), **filters)
            found += page
            show(len(found))
            if (cursor := page.next_cursor) is None or len(found) >= limit:
                return replace(page, items=tuple(found))


def without_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def confirm(question: str, yes: bool) -> None:
    """Ask for confirmation on a terminal. A script is never asked."""
    if not yes and sys.stdin.isatty():
        click.confirm(output.visible(question), abort=True, err=True)


def confirm_erasure(what: str, yes: bool) -> None:
    """An erasure cannot be undone, so even a script has to say yes."""
    if not yes and not sys.stdin.isatty():
        raise InvalidInput(f"this would erase {what} for good: add --yes to go ahead")
    confirm(f"Erase {what} for good?", yes)
