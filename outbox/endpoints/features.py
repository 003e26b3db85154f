"""What this release can do for an endpoint, which matters while releases run side by side.

A worker's heartbeat lists `FEATURES`. Management refuses to save what a live worker lacks, and a
worker holds a stored endpoint that it does not understand.
"""

from collections.abc import Mapping
from typing import Any

from outbox.endpoints.filters import compile_filter
from outbox.endpoints.kinds import KINDS
from outbox.endpoints.options import ALL_OPTIONS
from outbox.errors import InvalidInput
from outbox.model.endpoint import NOTES, Endpoint, Kind, State

BACKFILL = "backfill"

# Every release knows the kinds in `Kind` and the limits, so heartbeats do not list those.
_FIRST_KINDS = frozenset(Kind)
_STATES = frozenset(State)
# Each member of a document's `options`, with the parts that it may have.
STORED_OPTIONS = {
    one.stored_name: {part.stored_name for part in one.parts}
    for one in ALL_OPTIONS
    if not one.is_limit
}
FEATURES = frozenset(
    {*STORED_OPTIONS.keys() - NOTES, *KINDS.keys() - _FIRST_KINDS, BACKFILL, "event_types"}
)


def needs(endpoint: Endpoint) -> frozenset[str]:
    """The features that a worker must have to serve the endpoint as it is configured."""
    return frozenset({endpoint.kind, *endpoint.options}).difference(_FIRST_KINDS, NOTES)


def not_understood(document: Mapping[str, Any]) -> str | None:
    """What this release does not understand of a stored endpoint, in a sentence."""
    if document["kind"] not in KINDS:
        unknown: str | None = f"the kind {document['kind']!r:.40}"
    elif document["state"] not in _STATES:
        unknown = f"the state {document['state']!r:.40}"
    else:
        unknown = _unknown_option(document["options"]) if "options" in document else None
    return unknown and f"this release does not know {unknown}, so it holds the endpoint: upgrade"


def _unknown_option(options: Mapping[str, Any]) -> str | None:
    for name, value in options.items():
        if name not in STORED_OPTIONS:
            return f"the option {name!r:.40}"
        if (parts := STORED_OPTIONS[name]) and not parts.issuperset(value):
            return f"a part of the option {name!r}"
    try:
        compile_filter(options.get("filter", "{}"))
    except (InvalidInput, ValueError, TypeError):
        return "a part of its filter"
    return None
