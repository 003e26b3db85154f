"""What the assertions on events and on tasks share."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from outbox.errors import InvalidInput
from outbox.model.fields import read_key

_SHOWN = 20
# A producer may give these as a number, an ObjectId or a UUID, and they are stored as text.
_KEYS = ("event_id", "ordering_key", "tenant")


def read_expected(expected: dict[str, Any], kind: type, *more: str) -> dict[str, Any]:
    """Refuse a name that is neither a field of `kind` nor in `more`, and spell keys as stored."""
    known = {*(field.name for field in fields(kind)), *more}
    if unknown := expected.keys() - known:
        raise InvalidInput(f"{kind.__name__} has no {sorted(unknown)}: use any of {sorted(known)}")
    return expected | {name: read_key(name, expected[name]) for name in _KEYS if name in expected}


def wrong_count(wanted: str, expected: dict[str, Any], found: int, held: Sequence[str]) -> str:
    """Word a failure. `held` has a line for each event or task in the outbox."""
    lines = "".join(f"\n  {line}" for line in held[-_SHOWN:])
    return (
        f"expected {wanted}{f' with {expected}' if expected else ''}, but found {found}. "
        f"The outbox holds {len(held)}:{lines}"
    )
