"""The catalogue of the events that customers may subscribe to: `admin.event_types`."""

import json
from typing import TYPE_CHECKING, Any

from outbox.errors import InvalidEvent, InvalidInput, NotFound, TooLarge
from outbox.manage.paging import DEFAULT_LIMIT
from outbox.manage.scope import Scope, Section
from outbox.manage.views import EventTypeInfo, Page
from outbox.model.fields import read_text
from outbox.model.names import EVERY_TENANT
from outbox.model.payload import to_json
from outbox.store.catalog.event_types import EventTypeRow

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_EVENT_TYPES = 1000
MAX_DESCRIPTION = 2000
MAX_JSON_BYTES = 64 * 1024


class EventTypes(Section):
    """All tenants read one catalogue, and only the administrator changes it."""

    def put(
        self,
        routing_key: str,
        description: str = "",
        example: object = None,
        schema: dict[str, Any] | None = None,
    ) -> EventTypeInfo:
        """Add a type or replace it. `schema` is a JSON Schema, which the example must fit."""
        scope = self._for_change()
        row = EventTypeRow(
            _id=_check_key(routing_key),
            description=_check_description(description),
            example=_as_text("example", example),
            schema=_as_text("schema", schema),
        )
        new, catalog = _view(row), scope.store.event_types
        if new.schema is not None:
            validator = _validator(new.schema)
            if new.example is not None:
                _validate(validator, new.example, "the example")
        old = catalog.find(routing_key)
        if old is None and len(catalog.keys()) >= MAX_EVENT_TYPES:
            raise InvalidInput(
                f"the catalogue has a limit of {MAX_EVENT_TYPES:,} types: delete some"
            )
        action = "event_type.updated" if old else "event_type.created"
        with scope.changing_routes():
            if old != row:
                with scope.audited(action, routing_key):
                    catalog.put(row)
        return new

    def get(self, routing_key: str) -> EventTypeInfo:
        self._scope.require("read")
        row = self._store.event_types.find(read_text("the routing key", routing_key))
        if row is None:
            raise _missing(routing_key)
        return _view(row)

    def list(self, *, cursor: str | None = None, limit: int = DEFAULT_LIMIT) -> Page[EventTypeInfo]:
        """List the types by routing key."""
        self._scope.require("read")
        found = self._store.event_types.page(self._position(cursor, limit), limit)
        return self._page(map(_view, found.rows), found.next)

    def delete(self, routing_key: str) -> None:
        """Bindings that a portal made stop passing this type at once."""
        scope = self._for_change()
        key = read_text("the routing key", routing_key)
        with scope.audited("event_type.deleted", key), scope.changing_routes():
            if not scope.store.event_types.delete(key):
                raise _missing(routing_key)

    def check(self, routing_key: str, body: bytes) -> None:
        """Raise InvalidEvent if the type has a schema and the body does not fit it."""
        self._scope.require("read")
        row = self._store.event_types.find(routing_key)
        if row is None or (schema := _view(row).schema) is None:
            return
        what = f"the payload of {routing_key!r}"
        try:
            payload = json.loads(body)
        except ValueError:
            raise InvalidEvent(f"{what} is not JSON, but its event type has a schema") from None
        _validate(_validator(schema), payload, what)

    def _for_change(self) -> Scope:
        self._scope.require_administrator("change the event types")
        return self._scope.for_tenant(EVERY_TENANT)


def _check_key(routing_key: str) -> str:
    key = read_text("the routing key", routing_key)
    if not key or key != key.strip() or {"*", "#"} & set(key.split(".")):
        raise InvalidInput(
            f"{key!r} cannot name an event type: give one routing key such as order.paid, "
            "with no wildcard and no space around it"
        )
    return key


def _check_description(description: object) -> str:
    if not isinstance(description, str):
        raise InvalidInput(f"description is of type {type(description).__name__}: give text")
    if len(description) > MAX_DESCRIPTION:
        raise TooLarge(f"description is over the limit of {MAX_DESCRIPTION:,} characters")
    to_json(description, "description")  # This refuses text that is not valid Unicode.
    return description


def _as_text(name: str, value: object) -> str:
    if len(text := to_json(value, name)) > MAX_JSON_BYTES:
        raise TooLarge(f"{name} has {len(text):,} bytes, over the limit of {MAX_JSON_BYTES:,}")
    return text.decode()


def _validator(schema: object) -> "Validator":
    # The library is imported here because it takes longer to load than most commands run.
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise InvalidInput('schema is not a JSON Schema: give an object, as in {"type": "object"}')
    try:
        dialect = validators.validator_for(schema, Draft202012Validator)
        dialect.check_schema(schema)
    except SchemaError as error:
        raise InvalidInput(
            f"schema is not a JSON Schema: at {error.json_path:.200}, {error.message:.300}"
        ) from None
    except (ValueError, RecursionError):
        raise InvalidInput("schema has a malformed $schema, or is nested too deeply") from None
    # With an empty registry, a reference to a URL is never fetched.
    return dialect(schema, registry=Registry())


def _validate(validator: "Validator", value: Any, what: str) -> None:
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        raise InvalidInput(
            "the schema has a $ref that leads outside it or in a circle: put its target in $defs"
        ) from None
    if error:
        raise InvalidEvent(
            f"{what} does not fit the schema: at {error.json_path:.200}, {error.message:.300}"
        )


def _view(row: EventTypeRow) -> EventTypeInfo:
    example, schema = json.loads(row["example"]), json.loads(row["schema"])
    return EventTypeInfo(row["_id"], row["description"], example, schema)


def _missing(routing_key: str) -> NotFound:
    return NotFound(f"there is no event type {routing_key!r} in the catalogue")
