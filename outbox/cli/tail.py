"""`outbox tail`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from outbox.cli import flags, output
from outbox.cli.events import filters
from outbox.cli.session import admin, all_items, connection
from outbox.errors import NotFound
from outbox.model.names import DEFAULT_TENANT, Status

if TYPE_CHECKING:
    from outbox.manage.views import EventInfo

_MAX_PER_POLL = 3000
_MAX_REMEMBERED = 20_000
_POLL_SECONDS = 0.5
# An event is stamped when its claim starts, and can be read only once that has committed.
_OVERLAP = timedelta(seconds=2)
_RECHECKS_PER_POLL = 50
_NEWEST_PENDING = 20
_FOR_EVER = datetime(9999, 1, 1, tzinfo=UTC)
_FINISHED = (Status.DONE, Status.FAILED, Status.UNROUTED)


class Follower:
    """Reports each new event, and each change of status until it has finished."""

    def __init__(self, wanted: dict[str, Any], now: datetime) -> None:
        self._events = admin().events
        self._wanted = wanted
        self._since = now
        self._seen: dict[str, Status] = {}  # The event that was looked at longest ago is first.

    def start(self, count: int, status: str | None) -> Iterator["EventInfo"]:
        if count:
            last = all_items(self._events.list, status=status, limit=count, **self._wanted)
            yield from self._changed(list(islice(last, count))[::-1])

    def poll(self, now: datetime) -> Iterator["EventInfo"]:
        listing, wanted = self._events.list, self._wanted
        # A period with an end leaves out what is not yet claimed, however much that is.
        received = all_items(listing, since=self._since, until=_FOR_EVER, **wanted)
        recent = list(islice(received, _MAX_PER_POLL))
        if len(recent) == _MAX_PER_POLL:
            output.note("Events come faster than this can show them, so some are left out.")
        pending = listing(status=Status.PENDING, limit=_NEWEST_PENDING, **wanted).items
        found = [*reversed(recent), *reversed(pending)]
        listed = {event.ref for event in found}
        unfinished = (ref for ref, status in self._seen.items() if status not in _FINISHED)
        others = (ref for ref in unfinished if ref not in listed)
        for ref in list(islice(others, _RECHECKS_PER_POLL)):
            try:
                found.insert(0, self._events.get(ref=ref))
            except NotFound:
                del self._seen[ref]
        self._since = max(self._since, now - _OVERLAP)
        return self._changed(found)

    def _changed(self, events: "list[EventInfo]") -> Iterator["EventInfo"]:
        for event in events:
            before = self._seen.pop(event.ref, None)
            self._seen[event.ref] = event.status
            if event.status not in (before, Status.CLAIMED):
                yield event
        for ref in list(islice(self._seen, max(0, len(self._seen) - _MAX_REMEMBERED))):
            del self._seen[ref]


@click.command()
@filters
@click.option(
    "--lines",
    "-n",
    type=click.IntRange(0, 1000),
    default=10,
    show_default=True,
    help="Earlier events to start with.",
)
@flags.any_tenant
def tail(status: str | None, lines: int, **wanted: Any) -> None:
    """Follow events as they arrive and finish, until Ctrl-C."""
    from pymongo.errors import ConnectionFailure, ExecutionTimeout

    with suppress(KeyboardInterrupt):
        clock = connection()[0].clock
        follower = Follower(wanted, clock.now())
        for event in follower.start(lines, status):
            _print(event)
        output.note("Following events. Ctrl-C stops.")
        away = False
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                for event in follower.poll(clock.now()):
                    if status in (None, event.status):
                        _print(event)
                away = False
            except (ConnectionFailure, ExecutionTimeout):
                if not away:
                    output.note("MongoDB does not answer. Still trying.")
                away = True


def _print(event: "EventInfo") -> None:
    from outbox.manage.views import EventInfo

    summary = {name: getattr(event, name) for name in EventInfo.__dataclass_fields__}
    if output.printed_as_json(EventInfo(**summary)):
        return
    status = output.state(event.status)
    output.say(
        event.finished_at or event.received_at or event.created_at or datetime.now(UTC),
        status._replace(text=f"  {status.text:<10}"),
        "" if event.tenant == DEFAULT_TENANT else f"{event.tenant}:",
        f"{event.event_id or event.ref}  {event.routing_key or ''}",
        output.Styled(f"  {output.shortened(event.last_error)}", "dim")
        if event.last_error
        else None,
    )
