"""Starting a backfill. The poller carries it out: see dispatch/backfill.py."""

from datetime import UTC, datetime, timedelta

from outbox.errors import Conflict, InvalidInput
from outbox.manage.endpoint_info import backfill_info
from outbox.manage.scope import Scope
from outbox.manage.token_rules import check_backfill
from outbox.manage.views import BackfillInfo

_EPOCH = datetime.fromtimestamp(0, UTC)
_TRIES = 20


def start_backfill(
    scope: Scope, name: str, since: datetime | None, until: datetime | None
) -> BackfillInfo:
    """A backfill that is running is widened to cover both periods."""
    latest = scope.store.clock.ask() + timedelta(milliseconds=1)
    since, until = _moment("since", since, _EPOCH), min(_moment("until", until, latest), latest)
    if since >= until:
        raise InvalidInput("since must be before until, and in the past")
    check_backfill(scope, scope.own_endpoint(name, "backfill"))
    with scope.audited("endpoint.backfilled", name):
        _start_or_widen(scope, name, since, until)
    return backfill_info(scope.endpoint(name))


def _start_or_widen(scope: Scope, name: str, since: datetime, until: datetime) -> None:
    for _ in range(_TRIES):
        endpoint = scope.own_endpoint(name, "backfill")
        state = {"since": since, "until": until, "reached": since, "examined": 0, "created": 0}
        if (old := endpoint.backfill) and "running" in old:
            restart = state | {"created": old["created"]}
            state = dict(old if old["since"] <= since else restart)
            state["until"] = max(until, old["until"])
        if scope.store.backfills.save_if_unchanged(endpoint, state):
            return
    raise Conflict(f"the backfill of {name!r} keeps being changed by others: try again")


def _moment(what: str, time: object, default: datetime) -> datetime:
    if time is None:
        return default
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise InvalidInput(f"{what} must be a datetime with a time zone")
    return max(time, _EPOCH)
