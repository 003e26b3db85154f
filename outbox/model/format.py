"""What producers and workers must agree on about the database."""

from collections.abc import Iterable, Mapping
from typing import Any

from pymongo import IndexModel

from outbox.errors import ConfigurationError, FormatError

FORMAT_VERSION = 2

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


def check_collation(collection: str, indexes: Iterable[Mapping[str, Any]]) -> None:
    """Refuse a collection that takes two different ids for one. `_id_` shows its collation."""
    for index in indexes:
        collation = index.get("collation", {})
        if not (
            collation.get("strength", 3) < 3
            or collation.get("numericOrdering")
            or collation.get("alternate") == "shifted"
        ):
            continue
        effect = "under which different ids can be equal, so one of two events would be dropped"
        if index["name"] == "_id_":
            raise ConfigurationError(
                f"{collection} was created with a collation {effect}: rename the collection, run "
                "`outbox init`, and copy its documents into the new one"
            )
        if index.get("unique") and "eventId" in index["key"]:
            raise ConfigurationError(
                f"the unique index {index['name']} on {collection} has a collation {effect}: "
                "drop that index, and run `outbox init`"
            )
