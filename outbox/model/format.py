"""What producers and workers must agree on about the database."""

from collections.abc import Mapping
from typing import Any

from pymongo import IndexModel

from outbox.errors import FormatError

FORMAT_VERSION = 1

# The index is partial, so that any number of events may leave the eventId out or set it to null.
EVENT_ID_INDEX = IndexModel(
    [("eventId", 1), ("tenant", 1)],
    name="event_id",
    unique=True,
    partialFilterExpression={"$or": [{"eventId": {"$gt": ""}}, {"eventId": {"$type": "number"}}]},
)


def check_format(document: Mapping[str, Any] | None) -> None:
    """Refuse a database whose `{_id: "format"}` document in the meta collection is newer."""
    version = document.get("version") if document else FORMAT_VERSION
    if not isinstance(version, int | float) or version > FORMAT_VERSION:
        raise FormatError(
            f"the database has format version {version!r}, but this release reads up to version "
            f"{FORMAT_VERSION}: upgrade celery-mongo-outbox"
        )
