"""What holds for a handler while workers of several releases declare it differently.

A handler's endpoint lists each release's declaration, in the order in which they first ran. One
is in force while a live worker has it, and the endpoint is bound to the keys of all in force.
No I/O happens here.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any, NotRequired, TypedDict

from outbox.endpoints.filters import passed_over
from outbox.endpoints.options import OPTIONS
from outbox.errors import ConfigurationError, InvalidInput
from outbox.handlers import Handler
from outbox.model.customers import is_customer
from outbox.model.endpoint import Endpoint, Kind, stored_limits
from outbox.model.event import Event
from outbox.routing import topic_matches

# When only older workers are left, the newer ones may be restarting. After this it is a rollback.
ROLLBACK_AFTER = timedelta(minutes=10)
# A poller may route by a binding for this long after it was removed.
_ROUTING_LAG = timedelta(minutes=1)
_RETIRED_KEPT = 10
# A handler shapes its data itself, and its limits are arguments of their own.
_OPTIONS = {one.name: one for one in OPTIONS if not one.is_limit and one.name != "transform"}


class Declaration(TypedDict):
    id: str  # a hash of the handler's key and the next three fields
    exchange: str
    keys: list[str]
    fields: dict[str, Any]  # of the endpoint: its target, limits and options
    absentSince: NotRequired[datetime]  # No live worker has it.
    retiredAt: NotRequired[datetime]  # It is no longer in force.


def declaration_of(handler: Handler) -> Declaration:
    target: dict[str, Any] = {"function": handler.path, "transactional": handler.transactional}
    if handler.own_events_only:
        target["ownEventsOnly"] = True
    fields = {"target": target, **stored_limits(handler), "options": _stored_options(handler)}
    keys = sorted(set(handler.keys))
    text = json.dumps([handler.key, handler.exchange, keys, fields], sort_keys=True)
    id_ = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
    return Declaration(id=id_, exchange=handler.exchange, keys=keys, fields=fields)


def updated(
    stored: Sequence[Declaration], own: Declaration, is_live: Callable[[str], bool], now: datetime
) -> list[Declaration]:
    """Return the list as it should be, seen by a worker that has the declaration `own`."""
    # A declaration that returns long after it was retired belongs to a new release.
    known = [
        one
        for one in stored
        if one["id"] != own["id"] or now - one.get("retiredAt", now) < ROLLBACK_AFTER
    ]
    if all(one["id"] != own["id"] for one in known):
        known.append(own)
    newest_first: list[Declaration] = []
    is_superseded = False
    for one in reversed(known):
        entry = one.copy()
        if one["id"] == own["id"] or is_live(one["id"]):
            entry.pop("absentSince", None)
            entry.pop("retiredAt", None)
            is_superseded = True
        elif now - entry.setdefault("absentSince", now) >= ROLLBACK_AFTER or is_superseded:
            entry.setdefault("retiredAt", now)
        newest_first.append(entry)
    forgotten = [one for one in newest_first if "retiredAt" in one][_RETIRED_KEPT:]
    return [one for one in reversed(newest_first) if one not in forgotten]


def in_force(declarations: Sequence[Declaration]) -> list[Declaration]:
    return [one for one in declarations if "retiredAt" not in one]


def endpoint_fields(declarations: Sequence[Declaration]) -> dict[str, Any]:
    """Return the newest live release's fields, widened to pass what any release in force wants."""
    newest = [one for one in declarations if "absentSince" not in one][-1]["fields"]
    every = [one["fields"] for one in in_force(declarations)]
    target, options = dict(newest["target"]), dict(newest["options"])
    if not all(fields["target"].get("ownEventsOnly") for fields in every):
        target.pop("ownEventsOnly", None)
    filters = list(dict.fromkeys(fields["options"].get("filter") for fields in every))
    if None in filters:
        options.pop("filter", None)
    elif len(filters) > 1:
        options["filter"] = json.dumps({"$or": list(map(json.loads, filters))})
    return newest | {"target": target, "options": options}


def better_suited(
    own: Declaration, stored: Sequence[Declaration], event: Event, routed_at: datetime
) -> list[Declaration]:
    """Return the other declarations that ask for the event, if `own` does not.

    An event that none asks for came by an operator's binding or as a test, and suits any worker.
    """
    others = [
        one
        for one in stored
        if one["id"] != own["id"] and routed_at <= one.get("retiredAt", routed_at) + _ROUTING_LAG
    ]
    own_fit = _fit(own, event) if others else 0
    return [one for one in others if _fit(one, event) > own_fit]


def _fit(declaration: Declaration, event: Event) -> int:
    """Return 0 if it does not want the event, 2 if it does, and 1 if only the exchange differs."""
    fields = declaration["fields"]
    filtering = Endpoint("", "", "", Kind.HANDLER, options=fields["options"])
    if (
        not any(topic_matches(key, event.routing_key) for key in declaration["keys"])
        or (fields["target"].get("ownEventsOnly") and is_customer(event.tenant, event.by_tenant))
        or passed_over(event.body, [filtering])
    ):
        return 0
    return 2 if declaration["exchange"] == event.exchange else 1


def _stored_options(handler: Handler) -> dict[str, Any]:
    stored = {}
    for name, given in handler.options.items():
        if (option := _OPTIONS.get(name)) is None:
            raise ConfigurationError(
                f"the handler {handler.path} has no option {name!r}: see docs/guides/handlers.md"
            )
        try:
            if (value := option.checked(given)) is not None:
                stored[option.stored_name] = option.stored(value)
        except InvalidInput as error:
            raise ConfigurationError(f"the handler {handler.path}: {error}") from None
    return stored
