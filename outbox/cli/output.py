"""Tables, lines and JSON. Whatever is printed through here is text: never markup or an escape."""

import base64
import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from outbox.endpoints.options import camel
from outbox.model.names import DEFAULT_TENANT

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")
Row = Mapping[str, object]  # The keys are headings.

# Controls, lone surrogates, and the marks that reverse the direction of what follows.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NEVER_WRAP = 10_000
# People copy from these columns, so the others wrap first.
_COPIED = ("Event", "Id", "Name")
_LONGEST_WHOLE = 40
_ERROR_WIDTH = 80
_COLOURS = {
    "green": ("DONE", "succeeded", "active", "healthy", "ok", "create"),
    "red": ("FAILED", "failed", "rejected", "gone", "disabled", "failing", "problem", "delete"),
    "yellow": ("UNROUTED", "declined", "interrupted", "paused", "warning", "held", "undeclared"),
    "dim": ("skipped", "unchanged"),
}


class Styled(NamedTuple):
    text: str
    style: str


def state(word: object) -> Styled:
    colour = next((name for name, words in _COLOURS.items() if word in words), "cyan")
    return Styled(str(word), colour)


def heading(*parts: object) -> None:
    """Print an empty line, and then one whose first part is bold."""
    say()
    say(Styled(str(parts[0]), "bold"), *parts[1:])


def warn(text: str) -> None:
    say(Styled(text, "yellow"))


def shortened(text: str | None) -> str | None:
    return text if text is None or len(text) <= _ERROR_WIDTH else text[: _ERROR_WIDTH - 3] + "..."


def visible(text: str, *, keep: str = "") -> str:
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(*parts: object) -> None:
    """Print one line, never wrapped, so that what is in it can be copied."""
    plain = (
        not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    )
    pieces = map(_styled, parts)
    print("".join(piece.text if plain else _painted(piece) for piece in pieces), flush=True)


def note(message: str) -> None:
    """Print a message for the person at the terminal, on standard error."""
    click.echo(visible(message, keep="\n"), err=True)


def block(text: str) -> None:
    """Print text of several lines, such as a payload."""
    from rich.text import Text

    _console().print(Text(visible(text.replace("\r\n", "\n"), keep="\n\t")), soft_wrap=True)


def body(text: str | None, as_base64: str | None) -> None:
    """Print a payload byte for byte, or with its control characters escaped on a terminal."""
    data = base64.b64decode(as_base64 or "") if text is None else text.encode()
    if sys.stdout.isatty():
        block(data.decode(errors="backslashreplace"))
    else:
        click.echo(data, nl=False)


def table(rows: Iterable[Row], *, empty: str = "") -> None:
    """A heading that starts with `>` aligns right. A column of default tenants is left out."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    if not (rows := list(rows)):
        return say(empty) if empty else None
    has_tenants = any(row.get("Tenant") != DEFAULT_TENANT for row in rows)
    columns = {
        heading: [Text(*_styled(row[heading])) for row in rows]
        for heading in rows[0]
        if heading != "Tenant" or has_tenants
    }
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, cells in columns.items():
        justify: Any = "right" if heading.startswith(">") else "left"
        whole = heading in _COPIED and all(len(cell) <= _LONGEST_WHOLE for cell in cells)
        grid.add_column(heading.removeprefix(">"), justify=justify, overflow="fold", no_wrap=whole)
    for line in zip(*columns.values(), strict=True):
        grid.add_row(*line)
    return _console().print(grid)


def facts(pairs: Mapping[str, object]) -> None:
    """Print names and values. A value that is None is left out."""
    shown = {name: value for name, value in pairs.items() if value is not None}
    width = max(map(len, shown), default=0) + 2
    for name, value in shown.items():
        say(Styled(name.ljust(width), "bold"), value)


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("--json"))


def printed_as_json(value: object) -> bool:
    """Under --json, print the value and return True."""
    if wants_json():
        click.echo(json_line(value))
    return wants_json()


def json_line(value: object) -> str:
    """One line of JSON, in ASCII, with the names of fields in camelCase."""
    return json.dumps(value, default=_plain)


def result(value: object, *lines: str | None) -> None:
    """Print the value under --json, and else the lines that are not empty."""
    if not printed_as_json(value):
        for line in filter(None, lines):
            say(line)


def listing(items: Iterable[T], row: Callable[[T], Row], *, empty: str = "") -> None:
    """`items` is all that there is, or a `Page` that may have a cursor to go on from."""
    is_page = hasattr(items, "next_cursor")
    if not printed_as_json(items if is_page else {"items": (items := list(items))}):
        table(map(row, items), empty=empty)
        if getattr(items, "next_cursor", None):
            note("There may be more: raise --limit, or add a filter.")


@contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how many are done. Only a terminal shows the bar."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = (doing, BarColumn(), "{task.fields[count]}", TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(doing, total=total, count="")
        suffix = f"/{total:,}" if total else ""
        yield lambda done: bar.update(task, completed=done, count=f"{done:,}{suffix}")


def _console() -> "Console":
    from rich.console import Console

    return Console(highlight=False, width=None if sys.stdout.isatty() else _NEVER_WRAP)


def _styled(value: object) -> Styled:
    if isinstance(value, Styled):
        return Styled(visible(value.text), value.style)
    if isinstance(value, datetime):
        return Styled(f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z", "")
    return Styled("" if value is None else visible(str(value)), "")


def _painted(piece: Styled) -> str:
    """A style is a colour, `bold` or `dim`."""
    text, style = piece
    if style in ("bold", "dim"):
        return click.style(text, bold=style == "bold" or None, dim=style == "dim" or None)
    return click.style(text, fg=style) if style else text


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if as_json := getattr(value, "as_json", None):
        return as_json()
    if dataclasses.is_dataclass(value):
        return {camel(one.name): getattr(value, one.name) for one in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form")
