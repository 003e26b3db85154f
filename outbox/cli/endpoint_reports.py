"""`outbox endpoint list`, `show`, `secret` and `test`."""

import time
from typing import TYPE_CHECKING, Any

import click

from outbox.cli import files, output
from outbox.cli.common import any_tenant, every, given, managing, one_tenant, period
from outbox.cli.endpoint_flags import flags
from outbox.cli.failures import FAILED
from outbox.endpoints.options import OPTIONS
from outbox.errors import OutboxError
from outbox.model.durations import to_seconds
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.ops.wording import backlog_parts, counted, span

if TYPE_CHECKING:
    from outbox.manage import Admin
    from outbox.manage.views import AttemptInfo, BackfillInfo, EndpointInfo
    from outbox.store.monitoring.backlog import Backlog

_COUNTED_TOGETHER = 10
_LOOK_EVERY = 0.1


def _health(found: "EndpointInfo") -> output.Styled:
    return output.state("held" if found.health in ("down", "backing_off") else found.health)


@click.command("list")
@click.option("--health", help="Such as failing, or unwell for all but the healthy.")
@click.option("--search", metavar="TEXT", help="A part of the name.")
@any_tenant
def list_(health: str | None, search: str | None, tenant: str, as_json: bool) -> None:
    """List endpoints with their health and backlog."""

    backlogs: dict[str, Backlog] = {}
    with managing(tenant) as admin:
        found = list(every(admin.endpoints.list, health=health, search=search))
        with output.progress("Counting backlogs", len(found)) as advance:
            for start in range(0, len(found), _COUNTED_TOGETHER):
                ids = [one.id for one in found[start : start + _COUNTED_TOGETHER]]
                backlogs |= admin.status.backlogs(ids)
                advance(len(ids))
    if as_json:
        output.emit({"items": [one.as_json() | {"backlog": backlogs[one.id]} for one in found]})
        return
    output.table(
        ["Tenant", "Name", "Health", ">Backlog", ">Failed", "Destination"],
        (
            [
                one.tenant,
                one.name,
                _health(one),
                backlogs[one.id].total,
                backlogs[one.id].failed,
                one.destination,
            ]
            for one in found
        ),
        empty="There is no endpoint. Add one: outbox endpoint add NAME URL --key PATTERN",
    )


@click.command()
@click.argument("name")
@one_tenant
def show(name: str, tenant: str, as_json: bool) -> None:
    """Show an endpoint's settings, bindings, health and backlog."""
    from outbox.manage.endpoint_info import facts

    with managing(tenant) as admin:
        found = admin.endpoints.get(name)
        bindings = list(every(admin.bindings.list, endpoint=name))
        backlog = admin.status.backlogs([found.id])[found.id]
    if as_json:
        output.emit(found.as_json() | {"bindings": bindings, "backlog": backlog})
        return
    target, age = found.target.get, backlog.oldest_due_age
    output.facts(
        {
            "Name": found.name,
            "Id": found.id,
            "Tenant": found.tenant,
            "Kind": found.kind,
            "Destination": f"{target('method', '')} {found.destination}".strip(),
            "Queue": target("queue"),
            "Routing key": target("routingKey"),
            "Headers": "; ".join(map(": ".join, target("headers", {}).items())) or None,
            "Signing": target("signing"),
            "Old secret until": target("overlapUntil"),
            "Bindings": ", ".join(f"{one.key!r} from {one.source}" for one in bindings) or "none",
            "Function": target("function"),
            **dict(facts(found)),
            "Health": _health(found),
            "Problem": found.problem,
            "Declined": f"{counted(found.refusals, 'event')} in a row" if found.refusals else None,
            "Disabled for": found.disabled_reason,
            "Failing": f"{counted(found.failures, 'attempt')} in a row" if found.failures else None,
            "Failing since": found.failing_since,
            "Last error": found.last_error,
            "Next try": (found.probe_at or found.hold_until) if found.held else None,
            "Backfill": found.backfill and _progress(found.backfill),
            "Backlog": backlog_parts(backlog),
            "Deliveries": f"{backlog.in_flight} in flight, {backlog.failed} failed",
            "Oldest due": None if age is None else span(age),
        }
    )


@click.command()
@click.argument("name")
@one_tenant
def secret(name: str, tenant: str, as_json: bool) -> None:
    """Print what a receiver verifies signatures with, or what a pull consumer logs in with."""
    with managing(tenant) as admin:
        key = admin.endpoints.secret(name)
    output.result({"name": name, "secret": key}, key, as_json)


@click.command()
@click.argument("name")
@click.option("--wait", default="30s", show_default=True, help="For the answer. 0 does not wait.")
@click.option("--event-type", metavar="KEY", help="Send this type's example from the catalogue.")
@one_tenant
@click.pass_context
def test(
    ctx: click.Context, name: str, wait: str, event_type: str | None, tenant: str, as_json: bool
) -> None:
    """Send a test event to this endpoint alone, and show the answer."""
    patience = to_seconds(wait)
    with managing(tenant) as admin:
        event_id = admin.endpoints.send_test(name, event_type).event_id
        attempt = None
        if patience:
            owner = admin.for_tenant(DEFAULT_TENANT if tenant == EVERY_TENANT else tenant)
            with output.progress("Waiting for the answer"):
                attempt = _first_attempt(owner, event_id, time.monotonic() + patience)
        if patience and attempt is None:
            held = admin.endpoints.get(name).held
            why = f"{name} is held: resume it" if held else "run `outbox doctor`"
            raise OutboxError(f"the test event {event_id} had no answer within {wait}: {why}")
    if as_json:
        output.emit({"eventId": event_id, "attempt": attempt})
    elif attempt is None:
        output.say(f"Published the test event {event_id}.")
    else:
        output.facts(
            {
                "Test event": event_id,
                "Outcome": output.state(attempt.outcome),
                "Status code": attempt.status_code,
                "Took": f"{attempt.duration_ms or 0:g} ms",
                "Error": attempt.error,
                "Response": attempt.response,
            }
        )
    ctx.exit(FAILED if attempt and attempt.outcome != "succeeded" else 0)


def _first_attempt(admin: "Admin", event_id: str, deadline: float) -> "AttemptInfo | None":
    while time.monotonic() < deadline:
        for delivery in admin.deliveries.list(event_id=event_id):
            if attempts := admin.deliveries.attempts(delivery.id).items:
                return attempts[-1]
        time.sleep(_LOOK_EVERY)
    return None


@click.command()
@click.argument("name")
@period
@click.option("--wait", is_flag=True, help="Until the workers have made all its deliveries.")
@one_tenant
def backfill(name: str, wait: bool, tenant: str, as_json: bool, **times: Any) -> None:
    """Send it the retained events that its bindings and filter match, each once."""
    with managing(tenant) as admin:
        state = admin.endpoints.backfill(name, **times)
        with output.progress("Examining events") as advance:
            while wait and state.running:
                time.sleep(_LOOK_EVERY)
                before, state = state, admin.endpoints.get(name).backfill or state
                advance(state.examined - before.examined)
    output.result(state, f"The backfill of {name} is {_progress(state)}.", as_json)


def _progress(state: "BackfillInfo") -> str:
    counts = f"{counted(state.examined, 'event')} examined, {state.created:,} to be delivered"
    return f"{'running' if state.running else 'finished'}: {counts}"


@click.command()
@click.argument("name")
@click.option("--event", "event_id", metavar="ID", help="A stored event.")
@click.option("--payload", metavar="JSON|@FILE", help="A sample, in place of a stored event.")
@click.option("--routing-key", help="The sample's.")
@flags(one for one in OPTIONS if one.name in ("filter", "transform"))
@one_tenant
def preview(name: str, payload: str | None, tenant: str, as_json: bool, **options: Any) -> None:
    """Show what it would get for an event. --filter and --transform stand in for its own."""
    if payload is not None:
        text = files.read_text(payload[1:]) if payload.startswith("@") else payload
        options["payload"] = text.encode(errors="surrogateescape")
    with managing(tenant) as admin:
        shown = admin.endpoints.preview(name, **given(**options))
    if as_json:
        output.emit(shown)
        return
    verdict = shown.not_sent_because or "it is sent"
    output.facts({"Result": verdict, "Content type": shown.content_type})
    for line in shown.body.splitlines():
        output.say(line)


COMMANDS = [list_, show, secret, test, backfill, preview]
