"""`outbox endpoint`."""

import sys
import time
from typing import TYPE_CHECKING, Any

import click

from outbox.cli import files, flags, output
from outbox.cli.endpoint_flags import flags_of, gathered, removal_flags
from outbox.cli.failures import FAILED
from outbox.cli.session import admin, all_items, confirm, without_none
from outbox.endpoints.kinds import Spec, addable_kinds, changeable_fields, spec_of
from outbox.endpoints.options import ALL_OPTIONS, KEYS, OPTIONS, SOURCE
from outbox.errors import OutboxError
from outbox.model.durations import to_seconds
from outbox.model.endpoint import Kind
from outbox.model.names import DEFAULT_TENANT, EVERY_TENANT
from outbox.ops.wording import backlog_parts, counted, duration_text

if TYPE_CHECKING:
    from outbox.manage.views import AttemptInfo, BackfillInfo, EndpointInfo
    from outbox.store.monitoring.backlog import Backlog

_COUNTED_TOGETHER = 10
_POLL_SECONDS = 0.1
_ADD_ONE = "There is no endpoint. Add one: outbox endpoint add NAME URL --key PATTERN"


@click.group()
def endpoint() -> None:
    """Add, inspect and control destinations."""


def _add_command(kind: str, spec: Spec) -> None:
    @endpoint.command("add" if kind == Kind.WEBHOOK else f"add-{kind}", help=f"Add {spec.summary}.")
    @click.argument("name")
    @click.option(
        "--key", "keys", multiple=True, required=True, metavar="PATTERN",
        help=f"{KEYS.help} Repeat it for more.",
    )  # fmt: skip
    @flags_of((*spec.fields, SOURCE, *spec.options))
    @flags.one_tenant
    def add(name: str, **options: Any) -> None:
        added = admin().endpoints.add_kind(kind, name, **gathered(options, spec.options))
        is_made = spec.secret and options.get("secret") is None
        made = admin().endpoints.secret(name) if is_made else None
        line = f"Added the endpoint {name}: {added.destination}"
        output.result(added.as_json() | without_none(secret=made), line, _use_of(made, spec))


for _kind, _spec in addable_kinds().items():
    _add_command(_kind, _spec)

# What `--no-NAME` sets each of these to.
_REMOVED: dict[str, Any] = {"headers": {}} | {
    one.name: None for one in ALL_OPTIONS if one.default is None
}


@endpoint.command()
@click.argument("name")
@click.option(
    "--key", "keys", multiple=True, metavar="PATTERN",
    help="Replaces the endpoint's bindings from --source. Repeat it for more.",
)  # fmt: skip
@flags_of((*changeable_fields(), SOURCE, *ALL_OPTIONS))
@removal_flags(_REMOVED)
@flags.one_tenant
def update(name: str, **options: Any) -> None:
    """Change an endpoint. --header replaces all of its headers."""
    cleared = {option: value for option, value in _REMOVED.items() if options.pop(f"no_{option}")}
    changes = gathered(options | {"keys": options["keys"] or None}, ALL_OPTIONS)
    if changes.keys() & cleared.keys():
        raise click.UsageError("Give an option or its --no- form, not both.")
    if not changes and not cleared:
        raise click.UsageError("Give at least one option to change.")
    _report("Updated", admin().endpoints.update(name, **changes, **cleared))


@endpoint.command()
@click.argument("name")
@flags.one_tenant
def pause(name: str) -> None:
    """Hold its deliveries. None is lost."""
    _report("Paused", admin().endpoints.pause(name))


@endpoint.command()
@click.argument("name")
@flags.one_tenant
def resume(name: str) -> None:
    """Send again, whether it was paused, disabled or backing off."""
    _report("Resumed", admin().endpoints.resume(name))


@endpoint.command()
@click.argument("name")
@click.option("--secret", metavar="whsec_...", help="Without it, one is made and printed.")
@click.option("--overlap", default="24h", show_default=True, help="How long the old one works too.")
@flags.one_tenant
def rotate(name: str, secret: str | None, overlap: str) -> None:
    """Change to a new secret."""
    new = admin().endpoints.rotate_secret(name, secret=secret, overlap=overlap)
    made = new if secret is None else None
    old = f"works too for {overlap}" if to_seconds(overlap) else "no longer works"
    output.result(
        without_none(name=name, secret=made),
        f"Rotated the secret of {name}. The old one {old}.",
        _use_of(made, spec_of(admin().endpoints.get(name).kind)),
    )


@endpoint.command()
@click.argument("name")
@flags.yes
@flags.one_tenant
def delete(name: str, yes: bool) -> None:
    """Delete it with its bindings. Its pending deliveries fail."""
    found = admin().endpoints.get(name)
    confirm(f"Delete {name}? Its pending deliveries fail, and cannot be replayed", yes)
    with output.progress("Ending its deliveries"):
        admin().endpoints.delete(name)
    _report("Deleted", found)


@endpoint.command()
@flags.json
def reseal() -> None:
    """Encrypt all secrets under a new OUTBOX_SECRET_KEY.

    The key before it must be in OUTBOX_OLD_SECRET_KEYS.
    """
    with output.progress("Resealing"):
        count = admin().endpoints.reseal()
    line = f"Resealed {count:,} of the endpoints and sources. None needs an old key now."
    output.result({"resealed": count}, line)


@endpoint.command("list")
@click.option("--health", help="Such as failing, or unwell for all but the healthy.")
@click.option("--search", metavar="TEXT", help="A part of the name.")
@flags.any_tenant
def list_(health: str | None, search: str | None) -> None:
    """List endpoints with their health and backlog."""
    backlogs: dict[str, Backlog] = {}
    found = list(all_items(admin().endpoints.list, health=health, search=search))
    with output.progress("Counting backlogs", len(found)) as show:
        for start in range(0, len(found), _COUNTED_TOGETHER):
            ids = [one.id for one in found[start : start + _COUNTED_TOGETHER]]
            backlogs |= admin().status.backlogs(ids)
            show(len(backlogs))
    if output.printed_as_json(
        {"items": [one.as_json() | {"backlog": backlogs[one.id]} for one in found]}
    ):
        return
    output.listing(
        found,
        lambda one: {
            "Tenant": one.tenant,
            "Name": one.name,
            "Health": _health(one),
            ">Backlog": backlogs[one.id].total,
            ">Failed": backlogs[one.id].failed,
            "Destination": one.destination,
        },
        empty="No endpoint matches." if health or search else _ADD_ONE,
    )


@endpoint.command()
@click.argument("name")
@flags.one_tenant
def show(name: str) -> None:
    """Show an endpoint's settings, bindings, health and backlog."""
    from outbox.manage.endpoint_views import facts

    found = admin().endpoints.get(name)
    bindings = list(all_items(admin().bindings.list, endpoint=name))
    backlog = admin().status.backlogs([found.id])[found.id]
    if output.printed_as_json(found.as_json() | {"bindings": bindings, "backlog": backlog}):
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
            "Oldest due": None if age is None else duration_text(age),
        }
    )


@endpoint.command()
@click.argument("name")
@flags.one_tenant
def secret(name: str) -> None:
    """Print what a receiver verifies signatures with, or what a pull consumer logs in with."""
    key = admin().endpoints.secret(name)
    output.result({"name": name, "secret": key}, key)


@endpoint.command()
@click.argument("name")
@click.option("--wait", default="30s", show_default=True, help="For the answer. 0 does not wait.")
@click.option("--event-type", metavar="KEY", help="Send this type's example from the catalogue.")
@flags.one_tenant
def test(name: str, wait: str, event_type: str | None) -> None:
    """Send a test event to this endpoint alone, and show the answer."""
    patience = to_seconds(wait)
    event_id = admin().endpoints.send_test(name, event_type).event_id
    if not patience:
        output.result(
            {"eventId": event_id, "attempt": None}, f"Published the test event {event_id}."
        )
        return
    with output.progress("Waiting for the answer"):
        attempt = _first_attempt(event_id, time.monotonic() + patience)
    if attempt is None:
        why = (
            f"{name} is held: resume it"
            if admin().endpoints.get(name).held
            else "run `outbox doctor`"
        )
        raise OutboxError(f"the test event {event_id} had no answer within {wait}: {why}")
    if not output.printed_as_json({"eventId": event_id, "attempt": attempt}):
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
    sys.exit(0 if attempt.outcome == "succeeded" else FAILED)


def _first_attempt(event_id: str, deadline: float) -> "AttemptInfo | None":
    owner = admin().for_tenant(DEFAULT_TENANT) if admin().tenant == EVERY_TENANT else admin()
    while time.monotonic() < deadline:
        for delivery in owner.deliveries.list(event_id=event_id):
            if attempts := owner.deliveries.attempts(delivery.id).items:
                return attempts[-1]
        time.sleep(_POLL_SECONDS)
    return None


@endpoint.command()
@click.argument("name")
@flags.period
@click.option("--wait", is_flag=True, help="Until the workers have made all its deliveries.")
@flags.one_tenant
def backfill(name: str, wait: bool, **times: Any) -> None:
    """Send it the retained events that its bindings and filter match, each once."""
    state = admin().endpoints.backfill(name, **times)
    with output.progress("Examining events") as show:
        while wait and state.running:
            time.sleep(_POLL_SECONDS)
            state = admin().endpoints.get(name).backfill or state
            show(state.examined)
    output.result(state, f"The backfill of {name} is {_progress(state)}.")


def _progress(state: "BackfillInfo") -> str:
    counts = f"{counted(state.examined, 'event')} examined, {state.created:,} to be delivered"
    return f"{'running' if state.running else 'finished'}: {counts}"


@endpoint.command()
@click.argument("name")
@click.option("--event", "event_id", metavar="ID", help="A stored event.")
@click.option("--payload", metavar="JSON|@FILE", help="A sample, in place of a stored event.")
@click.option("--routing-key", help="The sample's.")
@flags_of(one for one in OPTIONS if one.name in ("filter", "transform"))
@flags.one_tenant
def preview(name: str, payload: str | None, **options: Any) -> None:
    """Show what it would get for an event. --filter and --transform stand in for its own."""
    if payload is not None:
        text, _ = files.text_or_file(payload, "--payload")
        options["payload"] = text.encode(errors="surrogateescape")
    shown = admin().endpoints.preview(name, **without_none(**options))
    if output.printed_as_json(shown):
        return
    verdict = shown.not_sent_because or "it is sent"
    output.facts({"Result": verdict, "Content type": shown.content_type})
    for line in shown.body.splitlines():
        output.say(line)


def _health(found: "EndpointInfo") -> output.Styled:
    return output.state("held" if found.health in ("down", "backing_off") else found.health)


def _use_of(secret: str | None, spec: Spec) -> str | None:
    return f"{spec.secret.use}: {secret}" if secret and spec.secret else None


def _report(done: str, found: "EndpointInfo") -> None:
    output.result(found, f"{done} the endpoint {found.name}: {found.destination}")
