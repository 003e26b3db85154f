"""The options that several commands take.

`--tenant` and `--json` reach no command's arguments: `session` and `output` look them up.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from outbox.endpoints.text import read_header_lines
from outbox.model.durations import to_seconds
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _remembered(name: str, **settings: Any) -> Decorator:
    def remember(ctx: click.Context, _: click.Parameter, value: object) -> None:
        ctx.meta[name] = value

    return click.option(name, expose_value=False, callback=remember, **settings)


def _tenant(default: str, help_: str) -> Decorator:
    return together(_remembered("--tenant", default=default, metavar="NAME", help=help_), json)


json = _remembered("--json", is_flag=True, help="Print JSON.")
one_tenant = _tenant(DEFAULT_TENANT, "The tenant to act on.  [default: default]")
any_tenant = _tenant(EVERY_TENANT, "Only this tenant.  [default: all]")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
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


headers = click.option(
    "--header",
    "headers",
    multiple=True,
    callback=lambda _, __, lines: read_header_lines(lines) or None,
    metavar="'NAME: VALUE'",
    help="A header to send. Repeat the option for more.",
)
